"""Answers about what the store holds, and how it came to."""
