"""The suite that every backend passes. A test module imports these tests and defines the fixture `backend`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from layers import (
    AG,
    DP,
    LIMITS,
    NONE,
    OP_SETS,
    RS,
    TP,
    assert_close,
    collectives_in,
    dense_layer,
    mesh_of,
    mlp_layer,
    signs_against,
    wrapped,
)

import te_cgemm as te

each_op = pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)
each_mesh_type = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


@dataclass
class Backend:
    """A backend's name, and what it takes."""

    name: str
    dtypes: tuple = ("float32", "bfloat16", "float16")
    takes_any_devices: bool = True
    hidden_multiple: int = 1

    def adopt(self, mesh):
        return mesh

    def hidden(self, size):
        return size + -size % self.hidden_multiple

    def dense_layer(self, op_set, tokens=(4, 24)):
        """With unsplit features that suit any number of tokens."""
        widths = (self.hidden(48), 72) if op_set is AG else (48, self.hidden(72))
        return dense_layer(op_set, tokens, widths[:1], widths[1:], self.dtypes[0])

    def verify(self, layer, dp, tpsp, **options):
        compiled = layer.verify(self.adopt(mesh_of(dp, tpsp, **options)), self.name)
        assert f"te_cgemm.{self.name}." in compiled.as_text()
        return compiled


def second_of_two(function):
    return lambda named: jax.vmap(function)(jax.tree.map(lambda a: jnp.stack([2 * a, a]), named))[1]


def mean_of_two_trips(function):
    return lambda named: jax.lax.scan(lambda c, _: (c, function(c)), named, length=2)[1].mean(0)


@pytest.fixture(params=[*OP_SETS, "mlp"])
def layer(request, backend):
    if request.param == "mlp":
        return mlp_layer(hidden=backend.hidden(40), dtype=backend.dtypes[0])
    return backend.dense_layer(OP_SETS[request.param])


@each_op
@pytest.mark.parametrize(("dp", "tpsp"), [(2, 3), (1, 8)])
def test_the_compiled_program_holds_the_backend(backend, op_set, dp, tpsp):
    layer = dense_layer(op_set, dtype=backend.dtypes[0])
    assert not signs_against(backend.name, backend.verify(layer, dp, tpsp).as_text(), layer, mesh_of(dp, tpsp))


@settings(max_examples=12)
@given(data=st.data())
def test_any_mesh_shape_and_dtype_matches_the_oracle(backend, data):
    sizes = [(1, 3), (2, 2), (2, 4), (4, 2), (1, 5), (2, 3), (1, 8)] + [(1, 1)] * backend.takes_any_devices
    dp, tpsp = data.draw(st.sampled_from(sizes))
    devices = data.draw(st.permutations(jax.devices())) if backend.takes_any_devices else jax.devices()
    op_set = data.draw(st.sampled_from([AG, RS]))
    split_side = [*data.draw(st.lists(st.integers(1, 3), max_size=1)), tpsp * data.draw(st.integers(4, 6))]
    other_side = data.draw(st.lists(st.integers(3, 7), min_size=1, max_size=2))
    other_side[-1] *= backend.hidden_multiple
    contracted, features = (other_side, split_side) if op_set is AG else (split_side, other_side)
    layer = dense_layer(
        op_set,
        tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))),
        tuple(contracted),
        tuple(features),
        data.draw(st.sampled_from(backend.dtypes)),
        split=len(split_side) - 1,
        transpose_batch_sequence=data.draw(st.booleans()),
    )
    mesh = te.make_mesh(dp=dp, tpsp=tpsp, devices=devices[: dp * tpsp], explicit=data.draw(st.booleans()))
    layer.verify(backend.adopt(mesh), backend.name)


@each_op
@each_mesh_type
@pytest.mark.parametrize("tokens", [(1, 1), (2, 7), (1,)], ids=str)
def test_a_sequence_that_tpsp_does_not_divide(backend, op_set, explicit, tokens):
    backend.verify(backend.dense_layer(op_set, tokens), 2, 4, explicit=explicit)


@each_op
def test_a_wide_shard_with_more_features_than_the_narrow_one(backend, op_set):
    sizes = ((16,), (72,)) if op_set is AG else ((72,), (16,))
    backend.verify(dense_layer(op_set, (4, 24), *sizes, dtype=backend.dtypes[0]), 2, 3)


@each_op
def test_fsdp(backend, op_set):
    layer = dense_layer(op_set, batch=(DP, "fsdp"), dtype=backend.dtypes[0])
    layer.specs["kernel"] = ["fsdp", TP] if op_set is AG else [TP, "fsdp"]
    backend.verify(layer, 2, 2, fsdp=2)


@each_mesh_type
def test_eager(backend, layer, explicit):
    mesh = backend.adopt(mesh_of(2, 2, explicit=explicit))
    with jax.set_mesh(mesh), te.use_backend(backend.name):
        layer.assert_matches(layer.step(layer.placed(mesh)))


def test_the_legacy_mesh_context_and_host_arrays(backend, layer):
    with backend.adopt(mesh_of(2, 2)), te.use_backend(backend.name):
        assert_close(layer.apply(**layer.operands), layer.expected["output"], LIMITS[backend.dtypes[0]])
        layer.assert_matches(jax.jit(layer.step)(layer.operands))


def test_compiling_after_every_context_has_closed(backend, layer):
    mesh = backend.adopt(mesh_of(2, 2))
    with jax.set_mesh(mesh), te.use_backend(backend.name):
        lowered = jax.jit(layer.step).lower(layer.placed(mesh))
    layer.assert_matches(lowered.compile()(layer.placed(mesh)))


@each_mesh_type
def test_checkpoint(backend, layer, explicit):
    backend.verify(wrapped(layer, jax.checkpoint), 2, 2, explicit=explicit)


@each_mesh_type
def test_vmap(backend, layer, explicit):
    backend.verify(wrapped(layer, second_of_two), 2, 2, explicit=explicit)


def test_vmap_over_the_batch(backend, layer):
    def per_example(function):
        return lambda named: jax.vmap(lambda x: function(named | {"x": x}))(named["x"])

    backend.verify(wrapped(layer, per_example), 2, 2)


@each_mesh_type
def test_scan(backend, layer, explicit):
    backend.verify(wrapped(layer, mean_of_two_trips), 2, 2, explicit=explicit)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", [{DP}, {TP}, {DP, TP}], ids=lambda axes: "+".join(sorted(axes)))
def test_inside_a_shard_map(backend, layer, manual, check_vma):
    def kept(spec):
        return P(*(axis if axis in manual else None for axis in spec))

    # On CPU, XLA aborts when a partly manual map sums a bfloat16 gradient, with or without our layers in it.
    layer.operands |= {name: array.astype("float32") for name, array in layer.operands.items() if name != "x"}
    gathers = layer.specs.get("kernel") == [None, TP]
    specs = {name: kept(spec) for name, spec in layer.specs.items()}
    out_spec = kept([DP, None, TP] if gathers else [DP, TP, None])
    options = {"in_specs": (specs,), "out_specs": out_spec, "axis_names": manual, "check_vma": check_vma}
    compiled = backend.verify(wrapped(layer, lambda f: jax.shard_map(f, **options)), 2, 4)
    assert collectives_in(compiled, lambda op_name: "te_cgemm." not in op_name).keys() <= {"all-reduce"}


def test_hessian_vector_product(backend):
    def product(op_sets):
        layer = mlp_layer(op_sets, dtype=backend.dtypes[0])
        gradient = jax.grad(lambda named: jnp.sum(layer.apply(**named) ** 2))
        return jax.jit(lambda named: jax.jvp(gradient, (named,), (named,))[1])(layer.operands)

    with jax.set_mesh(backend.adopt(mesh_of(1, 2))), te.use_backend(backend.name):
        expected, actual = product((NONE, NONE)), product((AG, RS))
    for name in expected:
        assert_close(actual[name], expected[name], max(1e-4, LIMITS[backend.dtypes[0]]), name)
