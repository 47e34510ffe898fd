import os

import jax
import pytest
from modelled import CUBLAS, LAYERS, explained, tpsp_transfers

import te_cgemm as te
from te_cgemm._src.core.workload.shapes import PRESETS
from te_cgemm._src.ops.linear.backends.ring import backend as ring
from te_cgemm._src.ops.linear.workload import LinearWorkload

pytestmark = pytest.mark.h100


@pytest.mark.parametrize("options", [CUBLAS, None], ids=["cublas", "no_flags"])
@pytest.mark.parametrize(("name", "rings"), list(zip(LAYERS, (3, 2, 5, 5), strict=True)))
@pytest.mark.sample(4)
def test_a_gemm_runs_beside_every_transfer(name, rings, options):
    kind, preset, dp, tpsp, *_ = LAYERS[name]
    with te.use_backend("ring"):
        explanation = explained(kind, preset, dp, tpsp, True, options=options)
    assert [each.kind for each in tpsp_transfers(explanation)] == ["collective-permute"] * rings * (tpsp - 1)
    explanation.assert_overlapped(min_hidden=0)


def test_the_ring_wins_where_its_chunks_are_large():
    ours = explained("dense-reduce_scatter", PRESETS["gpt3-175b"].overridden(ffn=12288, batch=16), 1, 2, False)
    assert (ours.decisions[0]["forward"], ours.speedup > 1.1) == ("ring", True)
    ours.assert_overlapped()


def test_a_ring_on_two_hosts_is_slower_without_our_compiler_options():
    def permute_seconds(options):
        with te.use_backend("ring"):
            return tpsp_transfers(explained("dense-all_gather", "te", 2, 8, False, options=options))[0].seconds

    apart = permute_seconds({"xla_gpu_collective_permute_connected_components": False})
    assert (apart > 1.8 * permute_seconds(None)) == (jax.__version_info__ >= (0, 11, 2))


def test_without_its_fences_the_ring_is_found_out(monkeypatch):
    monkeypatch.setattr(ring, "fence", lambda values: values)
    jax.clear_caches()
    with te.use_backend("ring"), pytest.raises(AssertionError, match="No GEMM runs beside"):
        explained("dense-all_gather", "te", 2, 4, True).assert_overlapped()
    jax.clear_caches()


@pytest.mark.parametrize("tpsp", [16, 32])
@pytest.mark.sample(1)
def test_a_long_ring_compiles_in_three_times_plain_xlas_time(tpsp):
    mesh = te.make_mesh(1, tpsp, devices=te.h100_devices(tpsp))
    layer = LinearWorkload("layernorm_mlp", PRESETS["gpt3-175b"].overridden(sequence=8192), "bfloat16", mesh)

    def seconds(collective):
        began = sum(os.times()[:4])  # Processor time, with that of ptxas, so that other work does not count.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), te.use_backend("ring-bulk"):
            text = layer.step(collective).lower(layer.operand_types).compile().as_text()
        assert ("collective-permute" in text) == collective
        return sum(os.times()[:4]) - began

    ratio = seconds(True) / seconds(False)
    print(f"{ratio:.2f} times plain XLA's time")
    assert ratio <= 3
