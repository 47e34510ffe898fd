"""Whole all-gathers and reduce-scatters on pieces of the tokens, each beside the GEMM of another piece."""
