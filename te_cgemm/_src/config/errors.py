"""The exit statuses of the commands, and the errors that lead to them."""

PASSED = 0
WRONG = 1
USAGE = 2
BROKEN = 3


class UsageError(ValueError):
    """The arguments, or the machine, rule the job out before it starts."""


class JobError(RuntimeError):
    """A rank died, hung or never came."""
