"""The task workflow: SFT and GRPO on an environment or a reward function."""
