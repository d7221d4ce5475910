"""Where work runs: the interface for stages and tasks, a plain loop, and Ray."""

GARBAGE_THRESHOLD = 50_000
"""For the processes that raypipe owns. Python's own threshold slows the imports by a seventh."""
