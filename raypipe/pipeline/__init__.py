"""The commands: each checks its input, plans its steps and runs those that are not yet done."""
