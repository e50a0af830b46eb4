"""Planners (ReAct and StackPlanner), and the prompts, training examples and rewards for SID alignment."""
