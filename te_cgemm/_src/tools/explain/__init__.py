"""Reading a compiled program's schedule, and pricing its kernels and transfers."""
