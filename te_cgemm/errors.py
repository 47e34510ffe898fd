"""The exit statuses of the commands, and the errors that lead to them."""

from te_cgemm._src.config.errors import BROKEN, PASSED, USAGE, WRONG, JobError, UsageError

__all__ = ["BROKEN", "PASSED", "USAGE", "WRONG", "JobError", "UsageError"]
