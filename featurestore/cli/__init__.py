"""The command line. It parses arguments, calls the method of the same name, and shows the result."""

from featurestore.cli import analysis, audit, building, definitions, serving, starting, tracking, upkeep
from featurestore.cli.app import main

__all__ = ["analysis", "audit", "building", "definitions", "main", "serving", "starting", "tracking", "upkeep"]
