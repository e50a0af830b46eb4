"""Readers for user-provided tables, and lexical matching."""
