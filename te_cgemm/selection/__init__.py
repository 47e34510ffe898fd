"""Which backend runs each pass of a call."""
