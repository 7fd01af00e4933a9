"""Sources, features and training sets: their settings, their files and their versions."""
