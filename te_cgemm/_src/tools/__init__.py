"""The commands, and the parts of them that users can call."""
