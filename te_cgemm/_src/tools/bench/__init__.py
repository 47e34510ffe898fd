"""Timing the backends side by side."""
