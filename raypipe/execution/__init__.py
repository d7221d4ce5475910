"""Where work runs: the interface for stages and tasks, a plain loop, and Ray."""
