"""The parts of the match stage."""
