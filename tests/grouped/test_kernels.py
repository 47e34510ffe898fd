"""The Hopper kernels, in Pallas's interpreter with its race detector, and compiled for an H100."""

import re

import jax
import jax.numpy as jnp
import pytest
from grouped import E4M3, E5M2, check_multiply, check_outer

import te_cgemm as te
from te_cgemm._src.compat.private import private
from te_cgemm._src.tools.explain.target import compiling_for

BF16 = ["bfloat16"] * 3


def assert_no_race():
    assert not private("pallas.mosaic_gpu.interpret.gpu_callbacks:get_races")().races_found


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "case",
    [
        ([3, 0, 140, 107, 0], 400, 256, 256, 1, BF16),
        ([128, 0, 128], 256, 72, 130, 2, ["float16", "float16", "float32"]),
        ([0, 1100, 5], 1152, 128, 384, 2, [E5M2, E4M3, "bfloat16"]),
    ],
    ids=["edges_and_padding", "whole_tiles_and_odd_widths", "fp8_over_two_bands"],
)
def test_multiply(case):
    check_multiply(*case, interpret=True)
    assert_no_race()


@pytest.mark.interpreter
@pytest.mark.parametrize("widths", [(256, 256), (72, 130)])
def test_outer(widths):
    check_outer([[3, 0, 189, 64, 0], [0, 0, 70, 0, 9]], 300, *widths, "bfloat16", interpret=True)
    assert_no_race()


def explained(groups, dtype=jnp.bfloat16, **options):
    def step(x, kernel, sizes):
        y, pull_back = jax.vjp(lambda x, kernel: te.grouped_dense(x, kernel, sizes, **options), x, kernel)
        return pull_back(jnp.tanh(y))

    mesh = te.make_mesh(devices=te.h100_devices(1))
    types = ((32768, 2048), dtype), ((groups, 2048, 1024), dtype), ((groups,), jnp.int32)
    with compiling_for(mesh):
        return te.explain(
            step, *(jax.ShapeDtypeStruct(*each, sharding=jax.NamedSharding(mesh, jax.P())) for each in types)
        )


@pytest.mark.h100
@pytest.mark.parametrize("recipe", [None, te.recipe.Float8CurrentScaling()], ids=["bfloat16", "fp8"])
def test_all_three_products_compile_to_kernels_that_spill_and_serialize_nothing(monkeypatch, capfd, recipe):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # Kernels that are alike are compiled only once in a process.
    found = explained(24 if recipe else 32, quantizer_set=te.QuantizerFactory.create_set(fp8_recipe=recipe))
    notes = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", notes) == ["0"] * 3, notes
    assert not re.search(r"\(C\d+\)", notes), notes
    assert (found.flops, found.timeline.unpriced) == (6 * 32768 * 2048 * 1024, {})


@pytest.mark.h100
def test_float32_takes_the_loop_and_says_so():
    with pytest.warns(UserWarning, match="loop of plain GEMMs"):
        assert not explained(4, jnp.float32).timeline.has_grouped_gemms
