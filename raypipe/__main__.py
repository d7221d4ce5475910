"""``python -m raypipe``, for a job whose working folder holds the package."""

from raypipe.cli import main

main()
