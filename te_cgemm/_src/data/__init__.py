"""From host data to global arrays."""
