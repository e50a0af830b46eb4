"""Memex: an environment wrapper that gives an agent indexed memory within one long episode."""
