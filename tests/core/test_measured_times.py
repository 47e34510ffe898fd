"""The model against times from real GPUs.

They are from XLA's `default_collective_perf_table` and `default_matmul_perf_table` (the OpenXLA Authors, Apache 2.0).
"""

import dataclasses

import pytest

import te_cgemm as te
from te_cgemm._src.core.cost.model import Lanes
from te_cgemm._src.core.cost.transfers import Endpoints, price_transfer
from te_cgemm._src.core.cost.work import KernelCost
from te_cgemm._src.hardware.calibration import CollectiveKind
from te_cgemm._src.hardware.known import hardware_of

H100, B200 = "NVIDIA H100 80GB HBM3", "NVIDIA B200"
MIB = 1 << 20
SIZES = [MIB << power for power in range(4, 12)]  # The larger of one device's input and output.
MICROSECONDS = {
    (H100, CollectiveKind.ALL_GATHER, 8): (82, 129, 214, 390, 729, 1392, 2730, 5343),
    (H100, CollectiveKind.ALL_GATHER, 4): (70, 113, 196, 350, 666, 1268, 2473, 4847),
    (H100, CollectiveKind.ALL_GATHER, 2): (60, 96, 161, 295, 549, 1049, 1997, 3905),
    (H100, CollectiveKind.ALL_REDUCE, 8): (145, 226, 380, 670, 1262, 2432, 4721, 9338),
    (H100, CollectiveKind.ALL_REDUCE, 4): (153, 218, 395, 738, 1420, 2777, 5415, 10654),
    (H100, CollectiveKind.ALL_REDUCE, 2): (101, 188, 330, 621, 1182, 2309, 4432, 8580),
    (H100, CollectiveKind.ALL_TO_ALL, 8): (106, 132, 219, 413, 759, 1460, 2796, 5533),
    (H100, CollectiveKind.ALL_TO_ALL, 4): (88, 136, 233, 358, 671, 1272, 2384, 4582),
    (H100, CollectiveKind.ALL_TO_ALL, 2): (79, 106, 170, 308, 517, 961, 1721, 3342),
    (H100, CollectiveKind.SWAP_PERMUTE, 8): (163, 301, 573, 942, 1096, 1873, 3697, 7344),
    (H100, CollectiveKind.ONE_WAY_PERMUTE, 8): (153, 298, 580, 650, 1018, 1994, 3962, 7895),
    (H100, CollectiveKind.RING_PERMUTE, 8): (238, 452, 877, 929, 1074, 1880, 3706, 7354),
    (H100, CollectiveKind.REDUCE_SCATTER, 8): (87, 134, 219, 412, 771, 1496, 2921, 5710),
    (H100, CollectiveKind.REDUCE_SCATTER, 4): (70, 124, 224, 404, 774, 1490, 2892, 5604),
    (H100, CollectiveKind.REDUCE_SCATTER, 2): (68, 126, 221, 406, 773, 1468, 2756, 5232),
    (B200, CollectiveKind.ALL_GATHER, 8): (60, 84, 162, 236, 433, 825, 1590, 3048),
    (B200, CollectiveKind.ALL_GATHER, 4): (74, 86, 128, 227, 424, 774, 1478, 2836),
    (B200, CollectiveKind.ALL_GATHER, 2): (51, 72, 114, 194, 358, 664, 1260, 2430),
    (B200, CollectiveKind.ALL_REDUCE, 8): (131, 197, 314, 457, 843, 1609, 3115, 6122),
    (B200, CollectiveKind.ALL_REDUCE, 4): (94, 165, 240, 431, 811, 1529, 2922, 5672),
    (B200, CollectiveKind.ALL_REDUCE, 2): (77, 121, 199, 350, 649, 1226, 2327, 4485),
    (B200, CollectiveKind.ALL_TO_ALL, 8): (76, 113, 165, 262, 459, 877, 1563, 3196),
    (B200, CollectiveKind.ALL_TO_ALL, 4): (78, 100, 162, 260, 459, 857, 1545, 2724),
    (B200, CollectiveKind.ALL_TO_ALL, 2): (80, 115, 158, 260, 453, 848, 1325, 2531),
    (B200, CollectiveKind.SWAP_PERMUTE, 8): (147, 260, 514, 863, 916, 1051, 2051, 4042),
    (B200, CollectiveKind.ONE_WAY_PERMUTE, 8): (142, 254, 507, 555, 625, 1046, 2061, 4093),
    (B200, CollectiveKind.RING_PERMUTE, 8): (221, 422, 830, 862, 913, 1046, 2032, 4003),
    (B200, CollectiveKind.REDUCE_SCATTER, 8): (61, 92, 172, 230, 441, 841, 1544, 2928),
    (B200, CollectiveKind.REDUCE_SCATTER, 4): (84, 84, 127, 224, 418, 751, 1400, 2668),
    (B200, CollectiveKind.REDUCE_SCATTER, 2): (51, 74, 116, 199, 353, 656, 1250, 2288),
}
TFLOPS = {
    (H100, 256, 4096, 4096): 418,
    (H100, 512, 4096, 2048): 530,
    (H100, 1024, 2048, 4096): 666,
    (H100, 1024, 4096, 1024): 494,
    (H100, 2048, 4096, 512): 449,
    (H100, 4096, 4096, 4096): 780,
    (B200, 256, 4096, 4096): 651,
    (B200, 512, 4096, 2048): 761,
    (B200, 1024, 2048, 4096): 1015,
    (B200, 1024, 4096, 1024): 723,
    (B200, 2048, 4096, 512): 648,
    (B200, 4096, 4096, 4096): 1417,
}


@pytest.mark.parametrize(("gpu", "kind", "ranks"), MICROSECONDS)
def test_each_collective_is_priced_within_a_fifth_of_its_measured_time(gpu, kind, ranks):
    sent = 1 if "permute" in kind else (ranks - 1) / ranks * (2 if kind is CollectiveKind.ALL_REDUCE else 1)
    costs = [price_transfer(hardware_of(gpu), kind, sent * size, Endpoints(range(ranks), 8)) for size in SIZES]
    assert [cost.seconds * 1e6 for cost in costs] == pytest.approx(MICROSECONDS[gpu, kind, ranks], rel=0.2)


@pytest.mark.parametrize(("gpu", "m", "n", "k"), TFLOPS)
def test_a_small_gemm_runs_at_its_measured_rate(gpu, m, n, k):
    lanes = Lanes(dataclasses.replace(hardware_of(gpu), kernel_latency=0))
    gemm = KernelCost(2 * (m * k + k * n + m * n), 2 * m * n * k, k=k)
    assert gemm.flops / lanes.price(gemm) / 1e12 == pytest.approx(TFLOPS[gpu, m, n, k], rel=0.2)


@pytest.mark.parametrize(
    ("kind", "mib", "permute_ranks", "sms"),
    [
        (CollectiveKind.ALL_GATHER, 16, 8, 24),
        (CollectiveKind.REDUCE_SCATTER, 16, 64, 24),
        (CollectiveKind.ALL_TO_ALL, 16, 8, 32),
        (CollectiveKind.RING_PERMUTE, 64, 8, 4),
        (CollectiveKind.RING_PERMUTE, 64, 2, 4),
        (CollectiveKind.RING_PERMUTE, 128, 8, 8),
        (CollectiveKind.RING_PERMUTE, 2048, 8, 32),
        (CollectiveKind.RING_PERMUTE, 2048, 16, 2),
    ],
)
def test_a_transfer_holds_an_sm_for_each_of_its_channels(kind, mib, permute_ranks, sms):
    assert price_transfer(te.Hardware(), kind, mib * MIB, Endpoints(range(2), permute_ranks)).sms == sms


def test_an_unmeasured_calibration_is_refused():
    with pytest.raises(ValueError, match="pass 'H100' or 'B200'"):
        te.Hardware(calibration="A100")
