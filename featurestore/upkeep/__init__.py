"""Freeing what the store no longer needs."""
