"""The fused kernel's arithmetic of tiles, and its refusals. Neither needs a JAX that can run it."""

import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layers import AG, LAST, RS, mesh_of

import te_cgemm as te
from te_cgemm._src.kernels.common.indexing import SWIZZLE_BYTES
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import SEND_SLOTS, Tiling
from te_cgemm._src.ops.linear.backends.fused import limits
from te_cgemm._src.ops.linear.backends.fused.backend import TUNED_TILES

tilings = st.builds(
    Tiling,
    st.sampled_from(TUNED_TILES),
    gathers=st.booleans(),
    ranks=st.integers(2, 8),
    outer=st.integers(1, 3),
    rows=st.integers(1, 9) | st.integers(1, 1200),
    k=st.just(64),
    n=st.integers(1, 500).map(lambda n: 8 * n),
    operand_bytes=st.sampled_from([1, 2]),
    result_bytes=st.sampled_from([2, 4]),
    payload_bytes=(st.integers(1, 20) | st.integers(1, 2000)).map(lambda n: 16 * n),
)


@settings(max_examples=40)
@given(tilings, st.sampled_from([1, 8, 66, 132]))
def test_each_tile_comes_once_and_after_those_that_it_waits_for(tiling, clusters):
    tiles = np.transpose(jax.jit(jax.vmap(lambda n: tiling.tile(n, clusters)))(np.arange(tiling.count))).tolist()
    number_of = {tuple(tile): number for number, tile in enumerate(tiles)}
    assert number_of.keys() == set(
        itertools.product(*map(range, (tiling.ranks, tiling.tile_rows, tiling.tile_columns)))
    )
    assert tiling.gathers or all(number <= number_of[0, *tile[1:]] for tile, number in number_of.items())


@settings(max_examples=60)
@given(tilings)
def test_a_rows_packets_cover_its_tokens_and_stay_inside_the_chunk_and_shared_memory(tiling):
    tokens, size = tiling.packet_shape
    assume(size <= tiling.payload_bytes)  # Otherwise the call is refused.
    assert (tokens * size % SWIZZLE_BYTES, tokens == 1 or size == tiling.payload_bytes) == (0, True)
    operands, subtiles = tiling.tiles.pipeline_bytes(tiling.tile_tokens), tiling.epilogue_slots * tiling.subtile_bytes
    assert 0 < subtiles <= (226 << 10) - operands - SEND_SLOTS * tokens * size
    packets = jax.jit(jax.vmap(tiling.packet_at, (None, 0)))
    for row in range(tiling.tile_rows // tiling.outer):
        covered, first = np.zeros((tiling.rows, tiling.payload_bytes // 16), bool), row * tiling.tile_tokens
        for token, byte in np.transpose(packets(row, np.arange(tiling.packets_in_row))):
            assert (0 <= token <= tiling.rows - tokens, 0 <= byte <= tiling.payload_bytes - size) == (True, True)
            covered[token : token + tokens, byte // 16 : (byte + size) // 16] = True
        assert covered[first : first + tiling.tile_tokens].all()
    assert first < tiling.rows <= first + tiling.tile_tokens


def refusal(op_set=AG, x=(2, 32, 64), features=64, dtype="bfloat16", recipe=None):
    def layer(x, kernel):
        fp8 = te.QuantizerFactory.create_set(fp8_recipe=recipe)
        return te.dense(x, kernel, None, LAST, collective_op_set=op_set, quantizer_set=fp8)

    with jax.set_mesh(mesh_of(1, 2)), te.use_backend("fused"), pytest.raises(NotImplementedError) as raised:
        jax.eval_shape(layer, jax.ShapeDtypeStruct(x, jnp.dtype(dtype)), jnp.zeros((x[-1], features)))
    return str(raised.value)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"dtype": "float32"}, "not float32; cast the input"),
        ({"features": 72}, "multiples of 8 features, not (64, 36); pad them"),
        ({"op_set": RS, "features": 68}, "multiples of 8 features, not (68, 32)"),
        ({"features": 48, "recipe": te.recipe.Float8CurrentScaling()}, "multiples of 16 features"),
        ({"x": (2, 64, 64), "recipe": te.recipe.MXFP8BlockScaling()}, "use Float8CurrentScaling or DelayedScaling"),
        ({"x": (2, 2, 24)}, "use 64 features, or a longer sequence"),
        ({"x": (2, 2048, 4096), "features": 1024}, "use smaller sizes, or Hopper GPUs"),
    ],
    ids=["float32", "gather_width", "scatter_width", "fp8_width", "mxfp8", "too_small", "too_large_to_interpret"],
)
def test_a_refusal_gives_the_remedy(call, reason):
    assert reason in refusal(**call)


def test_a_jax_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert re.search(r'run `pip install "jax.*>=0.12.1"`', refusal())


def test_a_program_that_would_run_is_refused_if_jax_does_not_know_its_devices(monkeypatch):
    mesh = mesh_of(1, 2)
    monkeypatch.setattr(limits, "peers_on", lambda mesh: limits.REAL)
    monkeypatch.setattr(limits, "refusals", lambda plan, forced: [])
    x, kernel = jax.device_put(
        (jnp.ones((1, 32, 64), jnp.bfloat16), jnp.ones((64, 64))), jax.NamedSharding(mesh, jax.P())
    )
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        te.use_backend("fused"),
        pytest.raises(NotImplementedError, match="devices are not known"),
    ):
        jax.jit(lambda x, kernel: te.gemm(x, kernel, collective_op=AG.forward)).lower(x, kernel)


def test_the_other_backends_do_not_import_pallas():
    script = """
import sys, jax, te_cgemm as te
from te_cgemm._src.ops.linear import backends
jax.config.update("jax_platforms", "cpu"), jax.config.update("jax_num_cpu_devices", 2)
with jax.set_mesh(te.make_mesh()):
    te.gemm(jax.numpy.ones((1, 4, 4)), jax.numpy.ones((4, 4)), collective_op=te.CollectiveOp.ALL_GATHER)
list(map(backends.named, backends.LISTED))
sys.exit("jax.experimental.pallas.mosaic_gpu" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
