"""The exit statuses of the commands, and the errors that lead to them."""

PASSED, WRONG, USAGE, BROKEN = 0, 1, 2, 3


class UsageError(ValueError):
    """The arguments, or the machine, rule the job out before it starts."""


class JobError(RuntimeError):
    """A rank died, hung or never came."""
