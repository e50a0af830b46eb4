"""GenMem's roles (retriever, planner, evolver), their demonstrations and rewards, and online bank evolution."""
