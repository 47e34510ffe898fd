"""Starting ranks, joining them into a job, and ending the job when one of them fails.

`jax.distributed` is the engine. Beside each rank runs a small watchdog process, which keeps working while the rank is
stopped or stuck in native code. The watchdogs report to a hub inside rank 0's, which admits ranks and names culprits.
"""
