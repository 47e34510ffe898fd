"""The public function `moe`, and the checks on its arguments."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from te_cgemm._src.compat.interception import refuse_a_rule_of_qwix
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import constant_axes
from te_cgemm._src.config import contexts
from te_cgemm._src.config.contexts import MeshResource, global_shard_guard
from te_cgemm._src.core import arguments
from te_cgemm._src.core.dispatch import dispatch_to_backend
from te_cgemm._src.core.layout import Layout, constrain, known_layout, reduced_axes, retype, typed_layout
from te_cgemm._src.core.logical import EXPERT_AXES, LogicalAxes, known_names, resolve
from te_cgemm._src.core.mesh import roles_of, size_of
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms
from te_cgemm._src.ops.grouped_gemm.operands import require_current_scaling
from te_cgemm._src.ops.linear.activation import Activation
from te_cgemm._src.ops.moe import block
from te_cgemm._src.ops.moe.call import MoeCall, pieces_of
from te_cgemm._src.ops.moe.plan import HEADROOM, StoredWeights, make_plan
from te_cgemm._src.ops.moe.routing import SCORES, SOFTMAX, TopKRouter
from te_cgemm._src.ops.moe.rule import CheckpointNames, Experts

WI_AXES = (EXPERT_AXES, "embed", "mlp")
WO_AXES = (EXPERT_AXES, "mlp", "embed")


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
    dtype: DTypeLike = jnp.float32,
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
        num_experts, num_experts_per_tok: How many experts there are, and to how many of them a token is assigned.
        activation_type: One of :func:`layernorm_mlp`'s activations. "clamped_silu" is gpt-oss's, which also clamps the
            other half and adds one to it.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". A token's weights are scaled to add up to one, unless it
            has a single score that is not a softmax.
        use_pre_softmax: Take the softmax over all experts, and leave the chosen weights as they are. With one
            expert for each token, a softmax router can only be trained with this.
        num_groups, group_topk: Cut the experts into that many groups, and choose only from a token's best ones.
        scaling_factor: Multiplies the weights.
        aux_loss_coeff: The factor of the loss that rewards even routing.
        quantizer_sets: A pair, for `wi` and `wo`. Sets for `Float8CurrentScaling` turn FP8 on.
        mesh_resource: Names the mesh's axes for this call.
        input_axes, gate_kernel_axes, wi_kernel_axes, wo_kernel_axes: Logical axis names for those arrays.
        dtype: The dtype of the auxiliary loss.
        recv_capacity_per_rank: The most tokens that one device's experts take. Others add nothing to the output.
        wi_0_checkpoint_name, wi_1_checkpoint_name, dispatch_checkpoint_name, wo_checkpoint_name: Names for the policies
            of `jax.checkpoint`: either of the first two for all that `wi` produces, the third for the tokens that have
            been dispatched, and the last for the output.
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
    router = _make_router(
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
    capacity = None
    if recv_capacity_per_rank is not None:
        capacity = _positive_int("recv_capacity_per_rank", recv_capacity_per_rank)
    if not isinstance(quantizer_sets, tuple | list) or len(quantizer_sets) != 2:
        raise TypeError("quantizer_sets: pass a pair, from te_cgemm.QuantizerFactory.create_set(2).")
    up_quantizers = require_current_scaling("quantizer_sets", quantizer_sets[0])
    down_quantizers = require_current_scaling("quantizer_sets", quantizer_sets[1])
    in_fp8 = bool(up_quantizers or down_quantizers)
    other_half = "clamped_linear" if activation_type == "clamped_silu" else "linear"
    activation = Activation.parse("activation_type", (activation_type, other_half), None)
    checkpoint_names = CheckpointNames(
        dispatched=_given_names(dispatch_checkpoint_name),
        hidden=_given_names(wi_0_checkpoint_name, wi_1_checkpoint_name),
        output=_given_names(wo_checkpoint_name),
    )

    with global_shard_guard(mesh_resource), global_shard_guard(_resource_without_a_mesh()):
        x = arguments.floating("x", x)
        mesh = ambient_mesh() or AbstractMesh((), ())
        if x.ndim < 2 or not x.size:
            raise ValueError(f"x has shape {x.shape}: pass [batch, sequence, hidden], with at least one token.")
        # Inside a shard_map over EP, the caller has the weights of one device's experts only.
        manual_ep_axes = tuple(axis for axis in roles_of(mesh).ep if axis in mesh.manual_axes)
        experts_given = math.ceil(router.experts / size_of(manual_ep_axes, mesh))
        parameters = _checked_parameters(
            router, x.shape[-1], experts_given, gate_kernel, wi, wo, wi_0_bias, wi_1_bias, wo_bias, expert_bias
        )
        gate = _never_trained(parameters.gate) if router.weighs_all_alike else parameters.gate

        x_layout = _logical_layout("input_axes", input_axes, x)
        x = constrain(x, x_layout, mesh)
        gate = constrain(gate, _logical_layout("gate_kernel_axes", gate_kernel_axes, gate), mesh)
        parameters = parameters._replace(gate=gate)
        stored_wi = _describe_weights("wi_kernel_axes", wi_kernel_axes, parameters.wi, hidden_dim=1)
        stored_wo = _describe_weights("wo_kernel_axes", wo_kernel_axes, parameters.wo, hidden_dim=2)
        token_layout = (known_layout(x, x_layout) or ())[:-1]
        plan = make_plan(
            mesh,
            x.shape[:-1],
            token_layout,
            stored_wi,
            stored_wo,
            constant_axes((x, parameters), mesh),
            experts=router.experts,
            per_token=router.per_token,
            dtype=x.dtype,
            capacity=capacity,
            headroom=float(headroom),
        )

        call = MoeCall.of(plan, in_fp8)
        config = dispatch_to_backend(call)
        plan = replace(plan, in_halves=contexts.interleaved.value and call.can_take_turns and pieces_of(config) == 1)
        local_wi_shape = (plan.local_experts, plan.hidden, 2 * plan.ffn)
        gemms = GroupedGemms.for_call(plan.assignments, local_wi_shape, x.dtype, None, in_fp8)
        buffers = plan.buffers(pieces_of(config))
        experts = Experts(
            plan, config.name, buffers, gemms, activation, up_quantizers, down_quantizers, checkpoint_names
        )
        y, aux_loss, received = block.run(router, experts, x, parameters)
        y = retype(y, typed_layout(x), mesh)
        if aux_loss is not None:
            aux_loss = aux_loss.astype(dtype)
        return y, aux_loss, received


@jax.custom_jvp
def _never_trained(gate: jax.Array) -> jax.Array:
    return gate


@_never_trained.defjvp
def _refuse_to_train(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise ValueError(
        "With num_experts_per_tok=1, the softmax over a token's chosen experts is always 1, so gate_kernel would learn "
        "nothing from the output. Pass use_pre_softmax=True. To keep the router as it is, apply jax.lax.stop_gradient "
        "to gate_kernel."
    )


def _resource_without_a_mesh() -> MeshResource | None:
    """Return a resource that names no axes if there is no mesh. None leaves the current resource in force."""
    if ambient_mesh() is not None:
        return None
    resource = contexts.mesh_resource.value
    if resource and resource.ep_resource:
        raise ValueError(
            f"ep_resource={resource.ep_resource!r} needs a mesh, and none is set. Call moe under jax.set_mesh."
        )
    return MeshResource()


def _given_names(*names: str | None) -> tuple[str, ...]:
    return tuple(name for name in names if name)


def _logical_layout(argument: str, axes: LogicalAxes, array: jax.Array) -> Layout | None:
    return resolve(argument, known_names(axes), array.ndim, ambient_mesh())


def _describe_weights(argument: str, axes: LogicalAxes, array: jax.Array, hidden_dim: int) -> StoredWeights:
    logical_layout = _logical_layout(argument, axes, array)
    return StoredWeights(array.shape, logical_layout, typed_layout(array), reduced_axes(array), hidden_dim)


def _positive_int(argument: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 < int(value) < 2**31:
        raise ValueError(f"{argument}={value!r}: pass a Python integer of 1 or more.")
    return int(value)


def _make_router(
    num_experts: int,
    num_experts_per_tok: int,
    score_function: object,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float,
    aux_loss_coeff: float,
) -> TopKRouter:
    experts = _positive_int("num_experts", num_experts)
    per_token = _positive_int("num_experts_per_tok", num_experts_per_tok)
    if per_token > experts:
        raise ValueError(f"num_experts_per_tok={per_token} is above num_experts={experts}. Pass at most that many.")
    score = str(getattr(score_function, "name", score_function)).lower().replace("_", "")  # TE also has an enum.
    if score not in SCORES:
        raise ValueError(f"score_function={score_function!r}: pass one of {', '.join(map(repr, SCORES))}.")
    for argument, value in (("scaling_factor", scaling_factor), ("aux_loss_coeff", aux_loss_coeff)):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{argument}={value!r}: pass a Python number.")
    if num_groups in (None, -1) and group_topk in (None, -1):
        groups = groups_kept = 1
    else:
        groups = _positive_int("num_groups", num_groups)
        groups_kept = _positive_int("group_topk", group_topk)
    if experts % groups or groups_kept > min(groups, per_token) or groups_kept * (experts // groups) < per_token:
        raise ValueError(
            f"num_groups={num_groups!r}, group_topk={group_topk!r} do not fit {per_token} of {experts} experts. Pass a "
            "num_groups that divides num_experts, and a group_topk that is at most num_groups and num_experts_per_tok, "
            "and whose groups hold enough experts."
        )
    return TopKRouter(
        experts=experts,
        per_token=per_token,
        score=score,
        pre_softmax=bool(use_pre_softmax),
        groups=groups,
        groups_kept=groups_kept,
        scaling=float(scaling_factor),
        aux_loss_coeff=float(aux_loss_coeff),
    )


def _checked_parameters(
    router: TopKRouter,
    hidden: int,
    experts_given: int,
    gate: jax.Array,
    wi: jax.Array,
    wo: jax.Array,
    wi_0_bias: jax.Array | None,
    wi_1_bias: jax.Array | None,
    wo_bias: jax.Array | None,
    expert_bias: jax.Array | None,
) -> block.MoeParameters:
    """Check the arrays' shapes. `experts_given` is the number of experts whose weights the caller has."""
    wo = arguments.floating("wo", wo)
    if wo.ndim != 3 or not wo.size:
        raise ValueError(f"wo has shape {wo.shape}: pass [experts, ffn, hidden].")
    if expert_bias is not None and router.score == SOFTMAX:
        raise ValueError('expert_bias does not work with softmax. Leave it out, or pass score_function="sigmoid".')
    ffn = wo.shape[1]
    wi_0_bias = arguments.optional_shaped("wi_0_bias", wi_0_bias, (experts_given, ffn), "[experts, ffn]")
    wi_1_bias = arguments.optional_shaped("wi_1_bias", wi_1_bias, (experts_given, ffn), "[experts, ffn]")
    return block.MoeParameters(
        gate=arguments.shaped("gate_kernel", gate, (hidden, router.experts), "[hidden, experts]"),
        wi=arguments.shaped("wi", wi, (experts_given, hidden, 2 * ffn), "[experts, hidden, 2 * ffn]"),
        wo=arguments.shaped("wo", wo, (experts_given, ffn, hidden), "[experts, ffn, hidden]"),
        wi_bias=_stack_biases(wi_0_bias, wi_1_bias),
        wo_bias=arguments.optional_shaped("wo_bias", wo_bias, (experts_given, hidden), "[experts, hidden]"),
        expert_bias=arguments.optional_shaped("expert_bias", expert_bias, (router.experts,), "one for each expert"),
    )


def _stack_biases(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    """Return [experts, 2, ffn], with zeros for a half that is missing, or None if both are."""
    given = second if first is None else first
    if given is None:
        return None
    return jnp.stack([jnp.zeros_like(given) if half is None else half for half in (first, second)], 1)
