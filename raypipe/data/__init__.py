"""From tables to a cohort: samples, genes, transforms, quality checks and simulation."""
