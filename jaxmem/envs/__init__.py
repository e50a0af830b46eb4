"""Built-in environments, and the classes for building tasks from data rows and Python functions."""
