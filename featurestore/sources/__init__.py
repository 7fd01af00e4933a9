"""Reads files, frames and queries into typed snapshots."""
