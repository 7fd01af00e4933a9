"""Builds: split, fit, apply and write, a batch at a time."""
