"""Mixtures of experts with random operands, and the same block in plain JAX, where every expert sees every token."""

import jax
import jax.numpy as jnp
import numpy as np
from layers import assert_close, normal

import te_cgemm as te

SMALL = {"num_experts": 8, "num_experts_per_tok": 2}


def mesh_with(dp=1, fsdp=1, ep=1, tpsp=1, **options):
    return te.make_mesh(dp, tpsp, fsdp=fsdp, ep=ep, devices=jax.devices()[: dp * fsdp * ep * tpsp], **options)


def operands(tokens=(8, 12), experts=8, hidden=16, ffn=24, biases=False, dtype="float32"):
    shapes = {"gate_kernel": (hidden, experts), "wi": (experts, hidden, 2 * ffn), "wo": (experts, ffn, hidden)}
    if biases:
        shapes |= {"wi_0_bias": (experts, ffn), "wi_1_bias": (experts, ffn), "wo_bias": (experts, hidden)}
    weights = {name: normal(seed, shape, dtype, 0.25) for seed, (name, shape) in enumerate(shapes.items(), 1)}
    return {"x": normal(0, (*tokens, hidden), dtype), **weights}


def favouring(given, *experts):
    """Operands with which every token visits these experts. A wider lead would leave the softmax no gradient."""
    x, gate = given["x"].copy(), given["gate_kernel"] / 4
    x[..., 0], gate[0, list(experts)] = 3, 1
    return given | {"x": x, "gate_kernel": gate}


def _top(values, count):
    return jnp.argsort(jnp.argsort(-values)) < count


def plain(x, gate_kernel, wi, wo, wi_0_bias=None, wi_1_bias=None, wo_bias=None, expert_bias=0, is_kept=True, **o):
    experts, k, kind = o["num_experts"], o["num_experts_per_tok"], o.get("score_function", "softmax")
    rows = x.reshape(-1, x.shape[-1]).astype("float32")
    logits = rows @ gate_kernel
    scores = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}.get(kind, lambda z: jax.nn.softplus(z) ** 0.5)(
        logits
    )
    merit = logits if kind == "softmax" and not o.get("use_pre_softmax") else scores + expert_bias
    if groups := o.get("num_groups"):
        best = jnp.sort(merit.reshape(len(rows), groups, -1))[..., -(k // o["group_topk"]) :].sum(-1)
        merit = jnp.where(jnp.repeat(_top(best, o["group_topk"]), experts // groups, 1), merit, -jnp.inf)
    is_chosen = _top(merit, k)
    weights = scores * is_chosen
    if not o.get("use_pre_softmax") if kind == "softmax" else k > 1:
        weights /= weights.sum(1, keepdims=True)
    gate, up = jnp.split(jnp.einsum("th,ehf->tef", rows, wi), 2, -1)
    gate, up = (each if bias is None else each + bias for each, bias in ((gate, wi_0_bias), (up, wi_1_bias)))
    results = jnp.einsum("tef,efh->teh", getattr(jax.nn, o.get("activation_type", "silu"))(gate) * up, wo)
    y = jnp.einsum("te,teh->th", weights * is_kept, results if wo_bias is None else results + wo_bias)
    aux_loss = experts / k * (scores / scores.sum(1, keepdims=True)).mean(0) @ is_chosen.mean(0)
    return (o.get("scaling_factor", 1) * y).reshape(x.shape), o.get("aux_loss_coeff", 0) * aux_loss, is_chosen


def step_of(block):
    """The output, the auxiliary loss, the gradients of a loss on both, and the block's third result."""

    def loss(given):
        y, aux_loss, third = block(**given)
        aux_loss = 0.0 if aux_loss is None else aux_loss
        return jnp.sin(y.astype("float32") + 1).sum() + aux_loss, ({"y": y, "aux_loss": jnp.asarray(aux_loss)}, third)

    def step(given):
        gradients, (results, third) = jax.grad(loss, has_aux=True)(given)
        return results | gradients, third

    return jax.jit(step)


def assert_same(found, expected, limit=2e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value, limit, name)


def assert_right(given, mesh=None, wrap=lambda block: block, limit=2e-5, placed=None, **options):
    """Returns what each device was asked for, and each token's experts."""
    options = SMALL | options
    expected, is_chosen = step_of(lambda **given: plain(**given, **options))(given)
    with jax.set_mesh(mesh):
        found, received = step_of(wrap(lambda **given: te.moe(**given, **options)))(placed or given)
    assert_same(found, expected, limit)
    return np.asarray(received), np.asarray(is_chosen)
