"""Artifacts under one URI: atomic writes, manifests, keys and versions."""
