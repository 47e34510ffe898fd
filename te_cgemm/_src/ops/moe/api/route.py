"""The public function `route`."""

from functools import partial
from typing import Any, NoReturn

import jax
from jax.sharding import AbstractMesh

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import constant_axes
from te_cgemm._src.core import arguments
from te_cgemm._src.core.collectives import NoCollectives
from te_cgemm._src.core.layout import known_layout, retype, typed_layout
from te_cgemm._src.ops.moe import block
from te_cgemm._src.ops.moe.api.arguments import checked_groups, checked_mask, positive_int, roles_if_there_is_a_mesh
from te_cgemm._src.ops.moe.plan import make_routing_plan
from te_cgemm._src.ops.moe.routing import SCORES, SOFTMAX, Routing, TopKRouter


def route(
    logits: jax.Array,
    k: int,
    *,
    mask: jax.Array | None = None,
    score_function: Any = SOFTMAX,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    expert_bias: jax.Array | None = None,
    aux_loss_coeff: float = 1.0,
    aux_loss_per_sequence: bool = False,
) -> Routing:
    """Choose each token's best experts, for :func:`apply_experts`. It works in float32, with or without a mesh.

    Args:
        logits: [batch, sequence, experts].
        k: The number of experts for each token.
        mask: Booleans of [batch, sequence], true for real tokens. The others get no expert, and are not counted.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". A token's weights are scaled to add up to one, unless it
            has a single score that is not a softmax.
        use_pre_softmax: Take the softmax over all experts, and leave the chosen weights as they are. With one
            expert for each token, a softmax router can only be trained with this.
        num_groups, group_topk: Cut the experts into that many groups, and choose only from a token's best ones.
        scaling_factor: Multiplies the weights.
        expert_bias: [experts], added to the scores for the choice alone. It gets no gradient. Softmax takes none.
        aux_loss_coeff: The factor of the loss that rewards even routing. Under even routing, that loss is the factor.
        aux_loss_per_sequence: Reward even routing within each sequence, and take the mean over the sequences.

    Returns:
        A named tuple of the `indices` and the `weights`, both of [batch, sequence, k], the `tokens_per_expert` of the
        whole batch, and the `aux_loss`. Padding has the index -1 and the weight 0.

    Raises:
        ValueError: The shapes or the options do not fit. Or the logits are differentiated, and the options give them
            no gradient.
    """
    with roles_if_there_is_a_mesh(None):
        logits = arguments.floating("logits", logits)
        if logits.ndim < 2 + bool(aux_loss_per_sequence) or not logits.size:
            raise ValueError(
                f"logits has shape {logits.shape}: pass [batch, sequence, experts], with at least one token."
            )
        options = score_function, use_pre_softmax, num_groups, group_topk, scaling_factor, aux_loss_coeff
        router = make_router(logits.shape[-1], "k", k, *options, balances_sequences=bool(aux_loss_per_sequence))
        is_real = checked_mask(mask, logits.shape[:-1])
        expert_bias = checked_expert_bias(router, expert_bias)
        mesh = ambient_mesh() or AbstractMesh((), ())
        layout = (known_layout(logits, None) or ())[:-1]
        constant = constant_axes((logits, mask, expert_bias), mesh)
        plan = make_routing_plan(mesh, logits.shape[:-1], layout, constant, NoCollectives().group)
        routing = block.route(router, plan, trainable(router, "k", logits), is_real, expert_bias)
        indices, weights = (retype(array, (*typed_layout(logits)[:-1], ()), mesh) for array in routing[:2])
        return routing._replace(indices=indices, weights=weights)


def make_router(
    num_experts: int,
    k_argument: str,
    k: int,
    score_function: object,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float,
    aux_loss_coeff: float,
    balances_sequences: bool = False,
) -> TopKRouter:
    experts = positive_int("num_experts", num_experts)
    per_token = positive_int(k_argument, k)
    if per_token > experts:
        raise ValueError(f"{k_argument}={per_token} is above num_experts={experts}. Pass at most that many.")
    score = str(getattr(score_function, "name", score_function)).lower().replace("_", "")  # TE also has an enum.
    if score not in SCORES:
        raise ValueError(f"score_function={score_function!r}: pass one of {', '.join(map(repr, SCORES))}.")
    arguments.python_numbers(scaling_factor=scaling_factor, aux_loss_coeff=aux_loss_coeff)
    groups, groups_kept = checked_groups(num_groups, group_topk, experts, per_token)
    return TopKRouter(
        experts=experts,
        per_token=per_token,
        score=score,
        pre_softmax=bool(use_pre_softmax),
        groups=groups,
        groups_kept=groups_kept,
        scaling=float(scaling_factor),
        aux_loss_coeff=float(aux_loss_coeff),
        balances_sequences=balances_sequences,
    )


def checked_expert_bias(router: TopKRouter, expert_bias: jax.Array | None) -> jax.Array | None:
    if expert_bias is not None and router.score == SOFTMAX:
        raise ValueError('expert_bias does not work with softmax. Leave it out, or pass score_function="sigmoid".')
    return arguments.optional_shaped("expert_bias", expert_bias, (router.experts,), "one for each expert")


def trainable(router: TopKRouter, k_argument: str, source: jax.Array) -> jax.Array:
    """Return what the logits come from. To differentiate it is an error if the router could learn nothing."""
    return _never_trained(k_argument, source) if router.weighs_all_alike else source


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _never_trained(k_argument: str, source: jax.Array) -> jax.Array:
    return source


@_never_trained.defjvp
def _refuse_to_train(k_argument: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    source = "the logits" if k_argument == "k" else "gate_kernel"
    raise ValueError(
        f"With {k_argument}=1, the softmax over a token's chosen experts is always 1, so {source} would learn nothing "
        "from the output. Pass use_pre_softmax=True. To keep the router as it is, apply jax.lax.stop_gradient to "
        f"{source}."
    )
