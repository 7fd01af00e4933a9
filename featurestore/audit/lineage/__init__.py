"""What each column came from, and what came of it."""
