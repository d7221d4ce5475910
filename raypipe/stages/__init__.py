"""The steps of a run: each reads artifacts, splits its work and writes one artifact."""
