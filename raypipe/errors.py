"""Expected failures, which the command line prints as a message without a traceback."""


class RaypipeError(Exception):
    """A failure whose message is written for the user."""

    exit_code = 1


class InputError(RaypipeError):
    """Input or settings that cannot be used. The message names the file, cause and remedy."""

    exit_code = 2


class FitError(RaypipeError):
    """A model that could not be fitted to the data."""


class StorageError(RaypipeError):
    """An output location that cannot be read or written."""


class ClusterError(RaypipeError):
    """A Ray cluster that cannot be reached or cannot run the work."""
