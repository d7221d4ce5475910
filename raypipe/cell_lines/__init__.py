"""Cell lines as models of a run's tumours."""
