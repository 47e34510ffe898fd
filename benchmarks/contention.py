"""How many SMs' worth of a ring step's GEMM a transfer costs, which is the model's `link_sms`. It prints JSON.

A kernel stands in for NCCL's. Its blocks take so much shared memory that no GEMM fits beside them, and they copy at the
link's rate for as long as the GEMMs are timed. It needs CuPy, and an A100 or a later data-centre GPU.
"""

import json
import statistics
import time

import cupy

# Rows, depth and columns of one step of a Llama-3-70B MLP at TP 8.
GEMMS = {"up": (1024, 8192, 7168), "down": (1024, 3584, 8192)}
HELD, BYTES_PER_NANOSECOND, STEPS = (4, 16, 24, 32), 345, 50
THREADS, SHARED_BYTES, WORDS = 1024, 120 << 10, 1 << 24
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
for_gemms, for_transfer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))


def milliseconds(a: cupy.ndarray, b: cupy.ndarray, held: int, lasts_ms: float) -> float:
    if held:
        numbers = map(cupy.int64, (WORDS, BYTES_PER_NANOSECOND, round(lasts_ms * 1e6)))
        with for_transfer:
            occupy((held,), (THREADS,), (source, target, *numbers), shared_mem=SHARED_BYTES)
    time.sleep(0.001)  # By then its blocks have their SMs.
    with for_gemms:
        began = for_gemms.record()
        for _ in range(STEPS):
            cupy.dot(a, b)
        ended = for_gemms.record()
    cupy.cuda.Device().synchronize()
    return cupy.cuda.get_elapsed_time(began, ended)


rows, sms = [], cupy.cuda.Device().attributes["MultiProcessorCount"]
for name, (height, depth, width) in GEMMS.items():
    a, b = (cupy.random.standard_normal(shape).astype(cupy.float16) for shape in ((height, depth), (depth, width)))
    cupy.cuda.Device().synchronize()
    lasts_ms = 1 + 3 * min(milliseconds(a, b, 0, 0) for _ in range(3))
    rounds = [[milliseconds(a, b, held, lasts_ms) for held in (0, *HELD)] for _ in range(9)]
    alone, *beside = (statistics.median(each) * 1e3 / STEPS for each in zip(*rounds, strict=True))
    rows += [
        {"gemm": name, "held": held, "alone_us": alone, "beside_us": took, "lost": sms * (1 - alone / took)}
        for held, took in zip(HELD, beside, strict=True)
    ]
print(json.dumps({"sms": sms, "rows": rows}))
