"""The rollout loop and the policies that it runs."""
