"""The check must fail when the library is wrong. Each fault is planted in the real code, in bfloat16."""

import functools
import math

import faults
import jax
import pytest

from te_cgemm._src.core.workload.fields import Field
from te_cgemm._src.ops.cross_entropy.pieces import Pieces
from te_cgemm._src.ops.interleave import splitting
from te_cgemm._src.ops.linear import rule, workload
from te_cgemm._src.ops.linear.backends.pipeline.backend import Pipeline
from te_cgemm._src.ops.linear.backends.ring.backend import Ring
from te_cgemm._src.ops.linear.backends.xla import Xla
from te_cgemm._src.tools.check import run
from te_cgemm._src.tools.request import CheckRequest

Request = functools.partial(CheckRequest, backend=["ring"])
GATHER, SCATTER = {"collective_type": "all_gather"}, {"collective_type": "reduce_scatter"}
MLP, PIPELINE = {"layer": ["layernorm_mlp"]}, {"backend": ["pipeline"]}
SAMPLED = {"seq_len": 1024, "hidden_in": 24, "hidden_out": 40}
FAULTS = [
    (faults.zero_gradient, GATHER, {"d_kernel"}),
    (faults.negated_gradient, GATHER, {"d_x"}),
    (faults.chunks_swapped, GATHER, {"output", "d_x", "d_kernel"}),
    (faults.partial_sum_dropped, SCATTER, {"output"}),
    (faults.mean_for_sum, SCATTER, {"output"}),
    (faults.bias_added_tp_times, SCATTER, {"output", "d_bias"}),
    (faults.gamma_not_summed_over_tpsp, MLP, {"d_gamma"}),
    (faults.dp_sum_missing, GATHER, {"d_kernel"}),
    (faults.one_rank_wrong, SCATTER, {"output"}),
    (faults.one_nan, SCATTER | SAMPLED, {"output"}),
    (faults.pieces_swapped, GATHER | PIPELINE, {"output"}),
    (faults.pieces_in_place_of_ranks, SCATTER | PIPELINE, {"d_x"}),
    (faults.wgrad_of_the_last_piece_only, MLP | PIPELINE, {"d_kernel_2"}),
]


@pytest.fixture(autouse=True)
def traced_afresh():
    jax.clear_caches()
    yield
    jax.clear_caches()


def wrong(case, **wanted):
    return {each["tensor"] for each in case["comparisons"] if not each["ok"] and wanted.items() <= each.items()}


@pytest.mark.parametrize(("fault", "options", "tensors"), FAULTS, ids=[each[0].__name__ for each in FAULTS])
def test_fault_is_caught_in_exactly_the_tensors_that_it_touches(fault, options, tensors, monkeypatch):
    fault(monkeypatch)
    report = run.run_check(Request(**options))
    (case,) = report["cases"]
    assert not report["ok"]
    assert wrong(case) == tensors
    assert all(case["errors"][name] is None or case["errors"][name] > 10 * case["limit"] for name in tensors)


@pytest.mark.parametrize("sizes", [{}, SAMPLED], ids=["in_full", "sampled"])
def test_the_oracle_catches_a_fault_that_the_reference_shares(sizes, monkeypatch):
    dense = workload.dense
    monkeypatch.setattr(workload, "dense", lambda x, *args, **named: dense(x[:, ::-1], *args, **named))
    (case,) = run.run_check(Request(**GATHER, **sizes))["cases"]
    assert wrong(case, against="reference") == set()
    assert wrong(case, subject="reference") == wrong(case, subject="ring") == {"output", "d_x", "d_kernel"}


@pytest.mark.parametrize(
    ("method", "change", "tensors"),
    [
        (None, None, set()),
        ("_d_logits", lambda d_logits: d_logits.at[:, -1].set(0), {"d_x", "d_kernel", "d_bias"}),
        pytest.param("_accumulate_wgrad", lambda total: total / 2, {"d_kernel"}, marks=pytest.mark.sweep),
        pytest.param("_summary", lambda each: each.at[:, 2].set(0), {"output"}, marks=pytest.mark.sweep),
    ],
    ids=["no_fault", "column_dropped", "pieces_averaged", "label_ignored"],
)
def test_a_fault_in_the_loss_is_caught(method, change, tensors, monkeypatch):
    if method:
        sound = getattr(Pieces, method)
        monkeypatch.setattr(Pieces, method, lambda *args: change(sound(*args)))
    report = run.run_check(Request(layer=["linear_cross_entropy"], **SAMPLED))
    # Random labels' logits average to nothing, so only each token's own loss shows them.
    assert [wrong(case) for case in report["cases"]] == [tensors, tensors - {"output"}]


def test_a_silent_fallback_fails_although_its_numbers_are_right(monkeypatch):
    monkeypatch.setattr(Ring, "gather_gemm", Xla.gather_gemm)
    monkeypatch.setattr(Ring, "gather_gemm_grads", Xla.gather_gemm_grads)
    (case,) = run.run_check(Request(**GATHER))["cases"]
    assert not case["ok"]
    assert wrong(case) == set()
    assert "the backend ring did not run" in case["failures"][0]


def test_pieces_that_are_merged_fail_although_their_numbers_are_right(monkeypatch):
    monkeypatch.setattr(Pipeline, "_cut", lambda self, pieces: tuple(pieces))
    (case,) = run.run_check(Request(**GATHER, **PIPELINE))["cases"]
    assert (case["ok"], wrong(case)) == (False, set())
    assert "all-gathers in place of 3" in case["failures"][0]


def test_the_default_check_finds_a_fault_that_only_a_mixed_choice_has(monkeypatch):
    grads = Xla.gather_gemm_grads

    def wrong_after_a_ring(self, ctx, x, weights, dy):
        dx, d_kernel = grads(self, ctx, x, weights, dy)
        return dx * (2 if forward == ["ring"] else 1), d_kernel

    forward, multiply = [], rule._forward_pass

    def noting_multiply(product, *operands):
        forward[:] = [product.forward.name]
        return multiply(product, *operands)

    monkeypatch.setattr(rule, "_forward_pass", noting_multiply)
    monkeypatch.setattr(Xla, "gather_gemm_grads", wrong_after_a_ring)
    report = run.run_check(CheckRequest(**GATHER))
    assert [(case["backend"], wrong(case)) for case in report["cases"] if not case["ok"]] == [("ring/xla", {"d_x"})]


def test_every_layer_and_backend_passes_without_a_fault_and_without_a_whole_array(monkeypatch):
    take, largest = Field.take, {}

    def noting_take(field, selection=()):
        values = take(field, selection)
        if len(field.shape) > 1 and "bias" not in field.name:
            largest[field.name] = max(largest.get(field.name, 0), values.size / math.prod(field.shape))
        return values

    monkeypatch.setattr(Field, "take", noting_take)
    asked = CheckRequest(layer=["gemm", "layernorm_dense", "layernorm_mlp"], backend=["ring-bulk", "xla"], **SAMPLED)
    report = run.run_check(asked)
    assert [case["failures"] for case in report["cases"]] == [[]] * 10
    assert report["oracle_tokens"] < 200
    assert max(largest.values()) == 1 / report["mesh"]["tensor_sequence"]


@pytest.mark.sweep
@pytest.mark.parametrize(("fault", "options", "tensors"), FAULTS, ids=[each[0].__name__ for each in FAULTS])
@pytest.mark.sample(4)
def test_the_limits_for_fp8_still_catch_it(fault, options, tensors, monkeypatch):
    fault(monkeypatch)
    (case,) = run.run_check(Request(**options, quantize_recipe="Float8CurrentScaling"))["cases"]
    assert wrong(case) == tensors


def test_a_sum_that_forgets_one_half_of_the_batch_is_caught(monkeypatch):
    monkeypatch.setattr(splitting, "_combining", lambda run, split, *arrays: run(*arrays[: len(split.operands)]))
    (case,) = run.run_check(CheckRequest(layer=["interleave"]))["cases"]
    assert wrong(case) == {"d_gamma", "d_beta", "d_kernel_1", "d_bias_1", "d_kernel_2", "d_bias_2"}


@pytest.mark.parametrize("recipe", [None, pytest.param("DelayedScaling", marks=pytest.mark.sweep)])
@pytest.mark.sample(1)
def test_an_interleaved_mlp_passes_only_if_it_has_run_in_halves(monkeypatch, recipe):
    request = CheckRequest(layer=["interleave"], quantize_recipe=recipe)
    assert [case["failures"] for case in run.run_check(request)["cases"]] == [[]]
    monkeypatch.setattr("te_cgemm._src.ops.interleave.api.in_turns", lambda whole, *rest: whole)
    assert "did not run" in run.run_check(request)["cases"][0]["failures"][0]
