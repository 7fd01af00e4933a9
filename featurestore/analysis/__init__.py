"""Looking at a build's train rows, and refitting a set's features on other rows."""
