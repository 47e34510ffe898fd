"""The model and the training step that the examples import."""
