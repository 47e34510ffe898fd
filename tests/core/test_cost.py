import contextlib
import dataclasses

import jax
import pytest
from layers import AG, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm._src.core.cost.model import DpAllReduce, seconds_of
from te_cgemm._src.core.cost.transfers import Endpoints
from te_cgemm._src.core.cost.work import KernelCost, Send, Step
from te_cgemm._src.hardware.calibration import CollectiveKind
from te_cgemm._src.ops.linear.backends.te import job


@pytest.mark.parametrize("name", ["auto", "te"])
def test_choosing_sets_up_no_job_for_te(name, monkeypatch):
    monkeypatch.setattr(job, "_job", None)
    layer = dense_layer(AG)
    with jax.set_mesh(mesh_of(1, 2)), te.use_backend(name), contextlib.suppress(NotImplementedError):
        jax.eval_shape(layer.step, layer.operands)
    assert job._job is None


SLOW = te.Hardware(
    flops=10, memory_bandwidth=2, link_bandwidth=1, kernel_latency=1, transfer_latency=2, network_bandwidth=0.25,
    network_latency=4, sms=10, link_sms=0, network_sms=0,
)  # fmt: skip
GEMM, COPY = KernelCost(traffic=4, flops=50), KernelCost(traffic=6)
HOST = Endpoints(range(8), 8)


def gather(wire_bytes):
    return Send(CollectiveKind.ALL_GATHER, wire_bytes)


def test_steps_priced_by_hand():
    assert seconds_of([Step([GEMM, COPY])], SLOW, HOST) == 6 + 4
    assert seconds_of([Step([GEMM], gather(3)), Step([GEMM], gather(9)), Step([], gather(1))], SLOW, HOST) == 6 + 11 + 3


@pytest.mark.parametrize(
    ("places", "kind", "seconds"),
    [
        (range(8), CollectiveKind.ALL_GATHER, 2 + 8),
        ((0, 8), CollectiveKind.ALL_GATHER, 4 + 32),
        ((0, 4, 8, 12), CollectiveKind.ALL_GATHER, 4 + 16),
        ((0, 4, 8, 12), CollectiveKind.RING_PERMUTE, 4 + 32),
    ],
    ids=["one_host", "one_card", "two_cards", "a_pair_has_one_card"],
)
def test_a_transfer_takes_the_link_of_its_group(places, kind, seconds):
    assert seconds_of([Step([], Send(kind, 8))], SLOW, Endpoints(places, 16)) == seconds


def test_a_gemm_lacks_a_transfers_sms_while_that_lasts():
    hardware = dataclasses.replace(SLOW, link_sms=5)
    assert seconds_of([Step([GEMM], gather(2))], hardware, HOST) == 1 + 4 + 3
    assert seconds_of([Step([GEMM, GEMM], gather(9))], hardware, HOST) == (1 + 10) + 6
    assert seconds_of([Step([COPY], gather(1))], hardware, HOST) == 4


@pytest.mark.parametrize(("hides", "peer", "is_hidden"), [(False, 1, False), (True, 1, True), (True, 8, False)])
def test_a_sum_over_dp_hides_only_within_a_host_and_where_it_is_fenced_with_a_gemm(hides, peer, is_hidden):
    steps = [Step([], wgrad_bytes=4), Step([GEMM], hides_all_reduce=hides), Step([GEMM])]
    sums = DpAllReduce(Endpoints((0, peer), 16), share=0.25)
    assert seconds_of(steps, SLOW, HOST, sums) == 12 + (0 if is_hidden else sums.cost(SLOW, 4).seconds)


def test_figures_that_leave_no_sm_are_refused():
    with pytest.raises(ValueError, match="at least one of the 132 SMs"):
        te.Hardware(link_sms=124)
