"""Collectives as point-to-point transfers between plain GEMMs."""
