"""The output projection and its loss, with no whole array of logits."""
