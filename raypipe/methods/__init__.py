"""Arrays to arrays: the numerical methods, which know nothing of files or scheduling."""
