"""Which backend runs each pass of a call, and the cost model behind that."""
