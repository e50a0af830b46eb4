"""A run's HTML report and terminal summary."""
