"""The experience bank."""
