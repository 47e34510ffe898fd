"""The mixture of experts."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from te_cgemm._src.compat.interception import refuse_a_rule_of_qwix
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import constant_axes
from te_cgemm._src.config import contexts
from te_cgemm._src.config.contexts import MeshResource, global_shard_guard
from te_cgemm._src.core import arguments
from te_cgemm._src.core.dispatch import dispatch_to_backend
from te_cgemm._src.core.layout import constrain, known_layout, reduced_axes, retype, typed_layout
from te_cgemm._src.core.logical import EXPERT_AXES, LogicalAxes, known_names, resolve
from te_cgemm._src.core.mesh import roles_of, size_of
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms
from te_cgemm._src.ops.grouped_gemm.operands import require_current_scaling
from te_cgemm._src.ops.linear.activation import Activation
from te_cgemm._src.ops.moe import block
from te_cgemm._src.ops.moe.call import MoeCall, pieces_of
from te_cgemm._src.ops.moe.plan import HEADROOM, Stored, make_plan
from te_cgemm._src.ops.moe.routing import SCORES, SOFTMAX, Router
from te_cgemm._src.ops.moe.rule import Experts, Names

WI_AXES, WO_AXES = (EXPERT_AXES, "embed", "mlp"), (EXPERT_AXES, "mlp", "embed")


def moe(
    x: jax.Array,
    gate_kernel: jax.Array,
    wi: jax.Array,
    wo: jax.Array,
    wi_0_bias: jax.Array | None = None,
    wi_1_bias: jax.Array | None = None,
    wo_bias: jax.Array | None = None,
    expert_bias: jax.Array | None = None,
    *,
    num_experts: int,
    num_experts_per_tok: int,
    activation_type: str = "silu",
    score_function: Any = SOFTMAX,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    aux_loss_coeff: float = 0.0,
    apply_topk_weights_early: bool = False,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    mesh_resource: MeshResource | None = None,
    quant_before_fsdp_ag: bool = False,
    input_axes: LogicalAxes = (),
    gate_kernel_axes: LogicalAxes = (),
    wi_kernel_axes: LogicalAxes = WI_AXES,
    wo_kernel_axes: LogicalAxes = WO_AXES,
    dtype: Any = jnp.float32,
    recv_capacity_per_rank: int | None = None,
    wi_0_checkpoint_name: str | None = None,
    wi_1_checkpoint_name: str | None = None,
    wo_checkpoint_name: str | None = None,
    dispatch_checkpoint_name: str | None = None,
    use_cudnn_fusion: bool = True,
    cudnn_native_weight_layout: bool | None = None,
    headroom: float = HEADROOM,
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """Send each token to its best experts, which are gated MLPs, and add up their weighted results.

    The experts are split over the mesh's EP axis, and the exchange of tokens is hidden behind their GEMMs. No token is
    dropped unless there is a capacity. It also works without that axis, and without a mesh.

    Args:
        x: [batch, sequence, hidden]. The GEMMs and the output have its dtype, and the router works in float32.
        gate_kernel: The router's weights, [hidden, experts].
        wi, wo: [experts, hidden, 2 * ffn] with the activation's half first, and [experts, ffn, hidden].
        wi_0_bias, wi_1_bias, wo_bias: [experts, ffn] for each half of `wi`, and [experts, hidden].
        expert_bias: [experts], added to the scores for the choice alone. It gets no gradient. Softmax takes none.
        num_experts, num_experts_per_tok: How many experts there are, and how many of them a token visits.
        activation_type: One of :func:`layernorm_mlp`'s activations. "clamped_silu" is gpt-oss's, which also clamps the
            other half and adds one to it.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". A token's weights are scaled to add up to one, unless it
            has a single score that is not a softmax.
        use_pre_softmax: Take the softmax over all experts, and leave the chosen weights as they are. With one
            expert for each token, a softmax router can only be trained with this.
        num_groups, group_topk: Cut the experts into that many groups, and choose only from a token's best ones.
        scaling_factor: Multiplies the weights.
        aux_loss_coeff: The factor of the loss that rewards even routing.
        quantizer_sets: For `wi` and `wo`. Sets for `Float8CurrentScaling` turn FP8 on.
        mesh_resource: Names the mesh's axes for this call.
        input_axes, gate_kernel_axes, wi_kernel_axes, wo_kernel_axes: Logical axis names for those arrays.
        dtype: That of the auxiliary loss.
        recv_capacity_per_rank: The most tokens that one device's experts take. Others add nothing to the output.
        wi_0_checkpoint_name, wi_1_checkpoint_name, dispatch_checkpoint_name, wo_checkpoint_name: Names for the policies
            of `jax.checkpoint`: either of the first two for all that `wi` produces, the third for the tokens that have
            arrived, and the last for the output.
        apply_topk_weights_early, quant_before_fsdp_ag, use_cudnn_fusion: They tune TE's kernels, and are ignored.
        cudnn_native_weight_layout: Not supported. True raises `NotImplementedError`.
        headroom: How many times its even share one device may send to another at full speed. More costs memory and
            traffic. Tokens beyond it are still computed, but later and with no overlap.

    Returns:
        The output; the auxiliary loss over the whole batch, or None if its factor is 0; and [devices, 1], how many
        tokens were routed to each device. Tokens were dropped if any of those is above the capacity.

    Raises:
        ValueError: The shapes or the router's options do not fit, or the EP size does not divide the experts. Or the
            router is differentiated, and its options give it no gradient.
    """
    refuse_a_rule_of_qwix()
    if cudnn_native_weight_layout:
        raise NotImplementedError("cudnn_native_weight_layout is not supported. Pass wi as [experts, hidden, 2 * ffn].")
    router = _router(
        num_experts,
        num_experts_per_tok,
        score_function,
        use_pre_softmax,
        num_groups,
        group_topk,
        scaling_factor,
        aux_loss_coeff,
    )
    if not isinstance(headroom, numbers.Real) or not 1 <= float(headroom) < math.inf:
        raise ValueError(f"headroom={headroom!r}: pass a Python number of 1 or more. The EP size covers any routing.")
    capacity = None if recv_capacity_per_rank is None else _count("recv_capacity_per_rank", recv_capacity_per_rank)
    if not isinstance(quantizer_sets, tuple | list) or len(quantizer_sets) != 2:
        raise TypeError("quantizer_sets: pass a pair, from te_cgemm.QuantizerFactory.create_set(2).")
    up, down = (require_current_scaling("quantizer_sets", each) for each in quantizer_sets)
    other_half = "clamped_linear" if activation_type == "clamped_silu" else "linear"
    activation = Activation.parse("activation_type", (activation_type, other_half), None)
    names = (dispatch_checkpoint_name,), (wi_0_checkpoint_name, wi_1_checkpoint_name), (wo_checkpoint_name,)

    with global_shard_guard(mesh_resource), global_shard_guard(_resource_without_a_mesh()):
        x, mesh = arguments.floating("x", x), ambient_mesh() or AbstractMesh((), ())
        if x.ndim < 2 or not x.size:
            raise ValueError(f"x has shape {x.shape}: pass [batch, sequence, hidden], with at least one token.")
        ep = tuple(axis for axis in roles_of(mesh).ep if axis in mesh.manual_axes)
        given = gate_kernel, wi, wo, wi_0_bias, wi_1_bias, wo_bias, expert_bias
        found = _parameters(router, x.shape[-1], math.ceil(router.experts / size_of(ep, mesh)), *given)
        if router.weighs_all_alike:
            found = found._replace(gate=_never_trained(found.gate))

        def layout(argument: str, axes: LogicalAxes, array: jax.Array) -> Any:
            return resolve(argument, known_names(axes), array.ndim, ambient_mesh())

        x = constrain(x, of_x := layout("input_axes", input_axes, x), mesh)
        found = found._replace(
            gate=constrain(found.gate, layout("gate_kernel_axes", gate_kernel_axes, found.gate), mesh)
        )
        stored = [
            Stored(array.shape, layout(argument, axes, array), typed_layout(array), reduced_axes(array), hidden_dim)
            for argument, axes, array, hidden_dim in (
                ("wi_kernel_axes", wi_kernel_axes, found.wi, 1),
                ("wo_kernel_axes", wo_kernel_axes, found.wo, 2),
            )
        ]
        sizes: dict[str, Any] = {
            "experts": router.experts,
            "per_token": router.per_token,
            "hidden": x.shape[-1],
            "ffn": found.wo.shape[1],
        }
        hint = (known_layout(x, of_x) or ())[:-1]
        sizes |= {"dtype": x.dtype, "capacity": capacity, "headroom": float(headroom)}
        plan = make_plan(mesh, x.shape[:-1], hint, stored, constant_axes((x, found), mesh), **sizes)
        config = dispatch_to_backend(MoeCall.of(plan, bool(up or down)))
        saved = Names(*(tuple(filter(None, each)) for each in names))
        products = GroupedGemms.for_call(
            plan.visits, (plan.local_experts, plan.hidden, 2 * plan.ffn), x.dtype, None, bool(up or down)
        )
        experts = Experts(plan, config.name, plan.buffers(pieces_of(config)), products, activation, (up, down), saved)
        y, aux_loss, received = block.run(router, experts, x, found)
        return retype(y, typed_layout(x), mesh), None if aux_loss is None else aux_loss.astype(dtype), received


@jax.custom_jvp
def _never_trained(gate: jax.Array) -> jax.Array:
    return gate


@_never_trained.defjvp
def _refuse_to_train(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "With num_experts_per_tok=1, the softmax over a token's chosen experts is always 1, so gate_kernel would learn "
        "nothing from the output. Pass use_pre_softmax=True. To keep the router as it is, apply jax.lax.stop_gradient "
        "to gate_kernel."
    )


def _resource_without_a_mesh() -> MeshResource | None:
    if ambient_mesh() is not None:
        return None
    if (named := contexts.mesh_resource.value) and named.ep_resource:
        raise ValueError(
            f"ep_resource={named.ep_resource!r} needs a mesh, and none is set. Call moe under jax.set_mesh."
        )
    return MeshResource()


def _count(argument: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or not 0 < int(value) < 2**31:
        raise ValueError(f"{argument}={value!r}: pass a Python integer of 1 or more.")
    return int(value)


def _router(
    experts: Any, per_token: Any, score: Any, pre_softmax: bool, groups: Any, kept: Any, scaling: Any, aux_coeff: Any
) -> Router:
    experts, per_token = _count("num_experts", experts), _count("num_experts_per_tok", per_token)
    if per_token > experts:
        raise ValueError(f"num_experts_per_tok={per_token} is above num_experts={experts}. Pass at most that many.")
    if (name := str(getattr(score, "name", score)).lower().replace("_", "")) not in SCORES:  # TE also has an enum.
        raise ValueError(f"score_function={score!r}: pass one of {', '.join(map(repr, SCORES))}.")
    for argument, value in (("scaling_factor", scaling), ("aux_loss_coeff", aux_coeff)):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{argument}={value!r}: pass a Python number.")
    said = f"num_groups={groups!r}, group_topk={kept!r}"
    if groups in (None, -1) and kept in (None, -1):
        groups = kept = 1
    groups, kept = _count("num_groups", groups), _count("group_topk", kept)
    if experts % groups or not kept <= min(groups, per_token) or kept * (experts // groups) < per_token:
        raise ValueError(
            f"{said} do not fit {per_token} of {experts} experts. Pass a num_groups that divides num_experts, and a "
            "group_topk that is at most num_groups and num_experts_per_tok, and whose groups hold enough experts."
        )
    return Router(experts, per_token, name, bool(pre_softmax), groups, kept, float(scaling), float(aux_coeff))


def _parameters(router: Router, hidden: int, own: int, *given: Any) -> block.Parameters:
    """`own` is the number of experts whose weights the caller has. Inside a shard_map over EP that is one device's."""
    gate, wi, wo, wi_0_bias, wi_1_bias, wo_bias, expert_bias = given
    if (wo := arguments.floating("wo", wo)).ndim != 3 or not wo.size:
        raise ValueError(f"wo has shape {wo.shape}: pass [experts, ffn, hidden].")
    if expert_bias is not None and router.score == SOFTMAX:
        raise ValueError('expert_bias does not work with softmax. Leave it out, or pass score_function="sigmoid".')
    ffn, shaped, optional = wo.shape[1], arguments.shaped, arguments.optional_shaped
    halves = [
        optional(f"wi_{i}_bias", each, (own, ffn), "[experts, ffn]") for i, each in enumerate((wi_0_bias, wi_1_bias))
    ]
    like = next((each for each in halves if each is not None), None)
    return block.Parameters(
        shaped("gate_kernel", gate, (hidden, router.experts), "[hidden, experts]"),
        shaped("wi", wi, (own, hidden, 2 * ffn), "[experts, hidden, 2 * ffn]"),
        shaped("wo", wo, (own, ffn, hidden), "[experts, ffn, hidden]"),
        None if like is None else jnp.stack([jnp.zeros_like(like) if each is None else each for each in halves], 1),
        optional("wo_bias", wo_bias, (own, hidden), "[experts, hidden]"),
        optional("expert_bias", expert_bias, (router.experts,), "one for each expert"),
    )
