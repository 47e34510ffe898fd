"""`collective_einsum`, and the `dot_general` hook with its operands in either order."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import AG, DP, RS, TP, assert_close, collectives_in, mesh_of, normal, place

import te_cgemm as te

SIZES = {"b": 4, "s": 16, "h": 24, "f": 32, "n": 8, "d": 6, "q": 3}
RINGS_ONLY = {"collective-permute", "all-reduce"}


def operands_for(subscripts, op_set, mesh):
    split = {"b": DP, "f": TP, "n": TP} | ({"s": TP} if op_set is AG else {})
    terms = subscripts.replace("...", "bs").partition("->")[0].split(",")
    return [
        place(normal(seed, [SIZES[each] for each in term], scale=0.3), mesh, list(map(split.get, term)))
        for seed, term in enumerate(terms)
    ]


def step_of(einsum, subscripts):
    def step(*operands):
        y, pull_back = jax.vjp(partial(einsum, subscripts), *operands)
        return y, *pull_back(jnp.cos(y))

    return jax.jit(step)


def assert_is_a_ring_with_the_same_results(einsum, subscripts, op_set, explicit=False):
    mesh = mesh_of(2, 4, explicit=explicit)
    operands = operands_for(subscripts, op_set, mesh)
    expected = step_of(jnp.einsum, subscripts)(*jax.device_get(operands))
    with jax.set_mesh(mesh):
        compiled = step_of(einsum, subscripts).lower(*operands).compile()
    jax.tree.map(partial(assert_close, limit=1e-5), compiled(*operands), expected)
    assert collectives_in(compiled).keys() == RINGS_ONLY


@pytest.mark.parametrize(
    ("subscripts", "op_set", "explicit"),
    [
        ("hf,bsh->bsf", AG, False),
        ("ndh,bsh->bnsd", AG, False),
        ("bsh,qnhd->qbsnd", AG, True),
        ("fh,...h", AG, False),
        ("dhn,bnsd->bsh", RS, True),
        ("...nd,ndh->...h", RS, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("ring")
def test_any_order_of_operands_and_dims(subscripts, op_set, explicit):
    assert_is_a_ring_with_the_same_results(te.collective_einsum(op_set.forward), subscripts, op_set, explicit)


@pytest.mark.usefixtures("ring")
def test_logical_axes_follow_their_operands_dims_and_say_which_is_which():
    einsum = te.collective_einsum(AG.forward, input_axes=(None, TP, DP), kernel_axes=(TP, None))
    assert_is_a_ring_with_the_same_results(einsum, "fh,hsb->fsb", AG)


@pytest.mark.parametrize(
    ("subscripts", "op_set"), [("hf,bsh->fbs", AG), ("hf,bsf->hbs", RS)], ids=["gather", "scatter"]
)
@pytest.mark.usefixtures("ring")
def test_the_dot_general_hook_with_the_weights_first(subscripts, op_set):
    einsum = partial(jnp.einsum, _dot_general=te.collective_dot_general(op_set.forward))
    assert_is_a_ring_with_the_same_results(einsum, subscripts, op_set)


def test_the_weights_first_inside_a_shard_map():
    mesh, hook = mesh_of(2, 4), te.collective_dot_general(AG.forward)
    kernel, x = operands_for("hf,bsh", AG, mesh)
    layer = partial(hook, dimension_numbers=(((0,), (2,)), ((), ())))
    with jax.set_mesh(mesh):
        y = jax.jit(jax.shard_map(layer, in_specs=(jax.P(None, TP), jax.P(DP, TP)), out_specs=jax.P(TP, DP)))(kernel, x)
    assert_close(y, jnp.einsum("hf,bsh->fbs", kernel, x), 1e-5)


@pytest.mark.parametrize(
    ("op_set", "letters"), [(AG, ("bsh", "hf", "bsf")), (RS, ("bsf", "fh", "bsh"))], ids=["gather", "scatter"]
)
@pytest.mark.parametrize("declared", [False, True])
def test_inside_a_shard_map_no_order_of_dims_or_operands_gives_another_shape(op_set, letters, declared):
    options = {"input_axes": (None,) * 3} if declared else {}
    hook = te.collective_dot_general(op_set.forward, **options)
    einsums = te.collective_einsum(op_set.forward, **options), partial(jnp.einsum, _dot_general=hook)
    narrow, wide = {"s": TP}, {"f": TP}
    splits = (narrow, wide, wide) if op_set is AG else (wide, wide, narrow)
    accepted = set()
    for terms in itertools.product(*(["".join(order) for order in itertools.permutations(term)] for term in letters)):
        if terms[0].index("b") > terms[0].index("s"):
            continue
        specs = [jax.P(*map(split.get, term)) for split, term in zip(splits, terms, strict=True)]
        types = [jax.ShapeDtypeStruct([SIZES[letter] for letter in term], jnp.float32) for term in terms]
        for einsum, (first, second) in itertools.product(einsums, [(0, 1), (1, 0)]):
            subscripts = f"{terms[first]},{terms[second]}->{terms[2]}"
            mapped = jax.shard_map(
                partial(einsum, subscripts), in_specs=(specs[first], specs[second]), out_specs=specs[2]
            )
            try:
                with jax.set_mesh(mesh_of(1, 2)), te.use_backend("xla"):
                    shape = jax.eval_shape(mapped, types[first], types[second]).shape
            except ValueError as error:
                if declared or "cannot tell which operand is the input" not in str(error):
                    raise
                continue
            assert shape == types[2].shape, subscripts
            accepted.add(subscripts)
    assert "{},{}->{}".format(*letters) in accepted


@pytest.mark.usefixtures("ring")
def test_nnx_einsum_layers_share_a_gather_and_out_sharding_is_honoured():
    mesh, einsum = mesh_of(2, 4, explicit=True), te.collective_einsum(AG.forward)
    x, kernel = operands_for("bsh,nhd", AG, mesh)
    layers = [nnx.Einsum("bsh,nhd->bsnd", kernel.shape, einsum_op=einsum, rngs=nnx.Rngs(seed)) for seed in (0, 1)]
    expected = [layer(jax.device_get(x)) for layer in layers]
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: te.share_gather(x, *layers)).lower(x).compile()
        assert einsum("bsh,nhd->nbsd", x, kernel, out_sharding=jax.P(TP, DP)).sharding.spec[:2] == (TP, DP)
    assert collectives_in(compiled) == {"collective-permute": 3}
    for actual, wanted in zip(compiled(x), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("subscripts", ["bsh,bhf->bsf", "bsh,hf->bf", "bsh,nd->bshnd", "bss,sf->bf"])
def test_what_is_no_projection_is_refused(subscripts):
    operands = [jnp.ones([SIZES[each] for each in term]) for term in subscripts.partition("->")[0].split(",")]
    with jax.set_mesh(mesh_of(2, 4)), pytest.raises(ValueError, match=r"not a projection.*jnp\.einsum"):
        te.collective_einsum(AG.forward)(subscripts, *operands)
