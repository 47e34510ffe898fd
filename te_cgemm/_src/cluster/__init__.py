"""The GPUs of a host, and agreement between ranks."""
