"""Carry a run's subtypes to new samples, and test whether they hold there."""
