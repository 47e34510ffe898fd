"""The grouped GEMMs of a mixture of experts."""
