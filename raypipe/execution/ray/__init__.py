"""The only importer of Ray: start-up, actors, tasks and Tune."""
