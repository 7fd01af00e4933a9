"""The transforms, one family in each file. `catalogue` finds them by name."""
