"""Evaluation metrics and confidence intervals."""
