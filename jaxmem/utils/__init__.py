"""Atomic file I/O, progress reporting and seeded selection."""
