"""Cancer subtypes from multi-omics cohorts."""
