"""The stages and commands of the GenMem workflow."""
