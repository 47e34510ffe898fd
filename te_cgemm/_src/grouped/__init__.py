"""GEMMs whose rows lie in groups, each with weights of its own. Their cost follows the rows, and not the groups."""
