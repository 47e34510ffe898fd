"""The grouped GEMMs of an MoE layer."""
