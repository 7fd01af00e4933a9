"""The command line. It parses arguments, calls the method of the same name, and shows the result."""

from featurestore.cli import analysis, audit, production, training
from featurestore.cli.app import main

__all__ = ["analysis", "audit", "main", "production", "training"]
