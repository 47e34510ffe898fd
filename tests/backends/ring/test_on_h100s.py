import os

import jax
import pytest
from modelled import CUBLAS, LAYERS, assert_half_hidden, explained, tpsp_transfers

import te_cgemm as te
from te_cgemm._src.backends.ring import backend as ring
from te_cgemm._src.tools.layers import Layer
from te_cgemm.models.shapes import PRESETS

pytestmark = pytest.mark.h100


@pytest.mark.parametrize("options", [CUBLAS, None], ids=["cublas", "no_flags"])
@pytest.mark.parametrize(("name", "rings"), list(zip(LAYERS, (3, 2, 5, 5), strict=True)))
def test_the_ring_hides_every_transfer(name, rings, options):
    kind, preset, dp, tpsp, *_ = LAYERS[name]
    with te.use_backend("ring"):
        explanation = explained(kind, preset, dp, tpsp, True, options=options)
    assert [each.kind for each in tpsp_transfers(explanation)] == ["collective-permute"] * rings * (tpsp - 1)
    assert_half_hidden(name, explanation)


def test_without_its_fences_the_ring_is_found_out(monkeypatch):
    monkeypatch.setattr(ring, "fence", lambda values: values)
    jax.clear_caches()
    with te.use_backend("ring"), pytest.raises(AssertionError, match="No GEMM runs beside"):
        explained("dense-all_gather", "te", 2, 4, True).assert_overlapped()
    jax.clear_caches()


@pytest.mark.parametrize("tpsp", [16, 32])
def test_a_long_ring_compiles_in_three_times_plain_xlas_time(tpsp):
    mesh = te.make_mesh(1, tpsp, devices=te.h100_devices(tpsp))
    layer = Layer("layernorm_mlp", PRESETS["gpt3-175b"].overridden(sequence=8192), "bfloat16", mesh)

    def seconds(collective):
        began = sum(os.times()[:4])  # Processor time, with that of ptxas, so that other work does not count.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), te.use_backend("ring-bulk"):
            text = layer.step(collective).lower(layer.operand_types).compile().as_text()
        assert ("collective-permute" in text) == collective
        return sum(os.times()[:4]) - began

    ratio = seconds(True) / seconds(False)
    print(f"{ratio:.2f} times plain XLA's time")
    assert ratio <= 3
