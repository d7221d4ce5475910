"""The only importer of Ray: start-up, actors, task fan-out and Tune."""
