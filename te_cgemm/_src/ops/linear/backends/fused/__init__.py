"""Our own kernels for Hopper, which make their transfers inside the GEMM. Pallas is imported only to lower one."""
