"""The SFT and GRPO trainers, and the training loop that they share."""
