"""The ops. Each folder defines `OP`, which is how the registry finds it."""
