"""Running a build's stored plan on new rows, with no store behind it."""
