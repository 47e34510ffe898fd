"""How many SMs' worth of a ring step's GEMM a transfer costs, which is the model's `link_sms`. It prints JSON.

A kernel stands in for NCCL's. Its blocks take so much shared memory that no GEMM fits beside them, and they copy at the
link's rate for as long as the GEMMs are timed. It needs CuPy, and an A100 or a later data-centre GPU.
"""

import json
import statistics
import time

import cupy

# The m, k and n of one ring step of a Llama-3-70B MLP at TP 8.
GEMMS = {"up": (1024, 8192, 7168), "down": (1024, 3584, 8192)}
HELD_SMS = (4, 16, 24, 32)
BYTES_PER_NANOSECOND = 345
STEPS = 50
ROUNDS = 9
THREADS = 1024
SHARED_BYTES = 120 << 10
WORDS = 1 << 24  # Each has 16 bytes.
SOURCE = r"""
extern "C" __global__ void __launch_bounds__(1024)
occupy(const uint4* __restrict__ source, uint4* __restrict__ target, long long words, long long rate, long long lasts) {
    const long long width = (long long)gridDim.x * blockDim.x, own = blockIdx.x * blockDim.x + threadIdx.x;
    long long began, now, moved = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        if (moved * 16 > (now - began) * rate) continue;
        for (int burst = 0; burst < 4; ++burst, moved += width) {
            const long long place = (moved + own) & (words - 1);
            target[place] = source[place];
        }
    } while (now - began < lasts);
}
"""

occupy = cupy.RawKernel(SOURCE, "occupy")
occupy.max_dynamic_shared_size_bytes = SHARED_BYTES
source, target = cupy.zeros((2, WORDS, 4), cupy.uint32)
gemm_stream = cupy.cuda.Stream(non_blocking=True)
transfer_stream = cupy.cuda.Stream(non_blocking=True)


def milliseconds(lhs: cupy.ndarray, rhs: cupy.ndarray, held_sms: int, transfer_ms: float) -> float:
    """Return the time of `STEPS` GEMMs, beside a transfer that holds that many SMs."""
    if held_sms:
        scalars = map(cupy.int64, (WORDS, BYTES_PER_NANOSECOND, round(transfer_ms * 1e6)))
        with transfer_stream:
            occupy((held_sms,), (THREADS,), (source, target, *scalars), shared_mem=SHARED_BYTES)
    time.sleep(0.001)  # By then the transfer's blocks have their SMs.
    with gemm_stream:
        began = gemm_stream.record()
        for _ in range(STEPS):
            cupy.dot(lhs, rhs)
        ended = gemm_stream.record()
    cupy.cuda.Device().synchronize()
    return cupy.cuda.get_elapsed_time(began, ended)


rows = []
sms = cupy.cuda.Device().attributes["MultiProcessorCount"]
for name, (m, k, n) in GEMMS.items():
    lhs = cupy.random.standard_normal((m, k)).astype(cupy.float16)
    rhs = cupy.random.standard_normal((k, n)).astype(cupy.float16)
    cupy.cuda.Device().synchronize()
    transfer_ms = 1 + 3 * min(milliseconds(lhs, rhs, 0, 0) for _ in range(3))
    rounds = [[milliseconds(lhs, rhs, held, transfer_ms) for held in (0, *HELD_SMS)] for _ in range(ROUNDS)]
    alone_us, *contended = (statistics.median(times) * 1e3 / STEPS for times in zip(*rounds, strict=True))
    for held, beside_us in zip(HELD_SMS, contended, strict=True):
        lost_sms = sms * (1 - alone_us / beside_us)
        rows.append({"gemm": name, "held": held, "alone_us": alone_us, "beside_us": beside_us, "lost": lost_sms})
print(json.dumps({"sms": sms, "rows": rows}))
