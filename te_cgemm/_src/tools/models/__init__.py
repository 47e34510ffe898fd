"""Whole models and their training step, for the benchmark and the examples."""
