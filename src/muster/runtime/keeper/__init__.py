"""The keeper: the one process of Muster beside the tasks, and a shepherd of its own for each."""
