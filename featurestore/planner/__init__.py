"""From definitions to expressions. It reads no rows and no files."""
