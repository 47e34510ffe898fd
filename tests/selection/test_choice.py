import contextlib
import dataclasses

import jax
import pytest
from layers import AG, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm._src.backends.te import job
from te_cgemm._src.backends.work import Step, Work
from te_cgemm._src.config.hardware import Route
from te_cgemm._src.selection.cost import Sums, seconds_of


@pytest.mark.parametrize("name", ["auto", "te"])
def test_choosing_sets_up_no_job_for_te(name, monkeypatch):
    monkeypatch.setattr(job, "_job", None)
    layer = dense_layer(AG)
    with jax.set_mesh(mesh_of(1, 2)), te.use_backend(name), contextlib.suppress(NotImplementedError):
        jax.eval_shape(layer.step, layer.operands)
    assert job._job is None


SLOW = te.Hardware(
    flops=10, memory_bandwidth=2, link_bandwidth=1, kernel_latency=1, transfer_latency=2, network_bandwidth=0.25,
    network_latency=4, gpus_per_host=4, sms=10, link_sms=0, network_sms=0,
)  # fmt: skip
GEMM, COPY = Work(traffic=4, flops=50), Work(traffic=6)


def test_steps_priced_by_hand():
    assert seconds_of([Step([GEMM, COPY])], SLOW, (0, 1)) == 6 + 4
    assert seconds_of([Step([GEMM], sent=3), Step([GEMM], sent=9), Step([], sent=1)], SLOW, (0, 1)) == 6 + 11 + 3


@pytest.mark.parametrize(
    ("group", "in_pairs", "seconds"),
    [
        ((0, 1, 2, 3), False, 2 + 8),
        ((0, 4), False, 4 + 32),
        ((0, 2, 4, 6), False, 4 + 16),
        ((0, 2, 4, 6), True, 4 + 32),
    ],
    ids=["one_host", "one_card", "two_cards", "a_pair_has_one_card"],
)
def test_a_transfer_takes_the_link_of_its_group(group, in_pairs, seconds):
    assert seconds_of([Step([], 8, in_pairs)], SLOW, group) == seconds


def test_a_gemm_lacks_a_transfers_sms_while_that_lasts():
    hardware = dataclasses.replace(SLOW, link_sms=5)
    assert seconds_of([Step([GEMM], sent=2)], hardware, (0, 1)) == 1 + 4 + 3
    assert seconds_of([Step([GEMM, GEMM], sent=9)], hardware, (0, 1)) == (1 + 10) + 6
    assert seconds_of([Step([COPY], sent=1)], hardware, (0, 1)) == 4


@pytest.mark.parametrize(
    ("own_stream", "hides", "seconds"), [(False, False, 12 + 8), (False, True, 8 + 6), (True, False, 12)]
)
def test_a_sum_over_dp_hides_only_where_xla_lets_it(own_stream, hides, seconds):
    sums = Sums(Route(own_stream, latency=0, bandwidth=1, sms=0), share=2, has_own_stream=own_stream)
    steps = [Step([], weights_grad=4), Step([GEMM], hides_sum=hides), Step([GEMM])]
    assert seconds_of(steps, SLOW, (0, 1), sums) == seconds


def test_figures_that_leave_no_sm_are_refused():
    with pytest.raises(ValueError, match="at least one of the 132 SMs"):
        te.Hardware(link_sms=124)
