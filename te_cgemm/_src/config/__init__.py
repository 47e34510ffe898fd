"""What surrounds a call: contexts, environment variables, and the kinds of error."""
