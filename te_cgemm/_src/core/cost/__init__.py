"""The cost model, which `auto` and `explain` share."""
