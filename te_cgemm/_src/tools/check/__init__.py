"""Proving outputs and gradients right."""
