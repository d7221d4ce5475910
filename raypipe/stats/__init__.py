"""Numerics that several features share: scaling, PCA, survival, Cox models and tests."""
