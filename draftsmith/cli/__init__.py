"""Parses the command line, calls the library and prints. Heavy imports wait until the recipe is valid."""

from draftsmith.cli.entry import main

__all__ = ["main"]
