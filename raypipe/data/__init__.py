"""Files to a cohort: readers, identifiers, transforms, gene sets, audit and simulation."""
