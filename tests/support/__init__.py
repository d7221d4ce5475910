"""Real servers and processes for the tests. Each is ended by its own process id."""
