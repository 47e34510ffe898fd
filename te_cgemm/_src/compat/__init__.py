"""Every use of JAX that is private or differs between versions."""
