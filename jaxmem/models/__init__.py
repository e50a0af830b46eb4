"""Model architectures: pure functions from parameters and token ids to hidden states."""
