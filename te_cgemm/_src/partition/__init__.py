"""Meshes, layouts, and the plan of a call."""
