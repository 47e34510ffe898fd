"""Measuring candidates and keeping the fastest. `bench` does that on built-in workloads, and `tune` on any step."""
