"""Loading and export of Hugging Face checkpoints."""
