"""FP8 recipes, scaling and state."""
