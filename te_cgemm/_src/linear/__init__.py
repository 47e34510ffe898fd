"""The way down from a layer's arguments: plan, choice, derivative rule, backend."""
