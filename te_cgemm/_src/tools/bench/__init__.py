"""The command that runs `tune`'s timings on built-in workloads."""
