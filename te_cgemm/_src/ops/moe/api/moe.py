"""The public function `moe`: our router and the experts together, with Transformer Engine's interface."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.config.contexts import MeshResource
from te_cgemm._src.core import arguments
from te_cgemm._src.core.layout import constrain, retype, typed_layout
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.moe import block
from te_cgemm._src.ops.moe.activation import GatedActivation
from te_cgemm._src.ops.moe.api import experts as experts_api
from te_cgemm._src.ops.moe.api.arguments import checked_mask, roles_if_there_is_a_mesh
from te_cgemm._src.ops.moe.api.experts import WI_AXES, WO_AXES, ExpertOptions
from te_cgemm._src.ops.moe.api.route import checked_expert_bias, make_router, trainable
from te_cgemm._src.ops.moe.plan import HEADROOM, Spread
from te_cgemm._src.ops.moe.routing import SOFTMAX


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
    mask: jax.Array | None = None,
    return_tokens_per_expert: bool = False,
) -> tuple[Any, ...]:
    """Route each token with :func:`route`, on the logits `x @ gate_kernel`, and pass it to :func:`apply_experts`.

    Args:
        x: [batch, sequence, hidden]. The GEMMs and the output have its dtype, and the router works in float32.
        gate_kernel: The router's weights, [hidden, experts].
        num_experts, num_experts_per_tok: How many experts there are, and to how many of them a token is assigned.
        mask, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor: As for :func:`route`.
        expert_bias, aux_loss_coeff: As for :func:`route`.
        wi, wo, wi_0_bias, wi_1_bias, wo_bias, headroom, recv_capacity_per_rank: As for :func:`apply_experts`.
        quantizer_sets, mesh_resource, dispatch_checkpoint_name, wo_checkpoint_name: As for :func:`apply_experts`.
        activation_type: The gate's activation, by its name or as a function of the gate alone.
        input_axes, gate_kernel_axes, wi_kernel_axes, wo_kernel_axes: Logical axis names for those arrays.
        dtype: The dtype of the auxiliary loss.
        wi_0_checkpoint_name, wi_1_checkpoint_name: Either names all that `wi` produces, for `jax.checkpoint`.
        apply_topk_weights_early, quant_before_fsdp_ag, use_cudnn_fusion: They tune TE's kernels, and are ignored.
        cudnn_native_weight_layout: Not supported. True raises `NotImplementedError`.
        return_tokens_per_expert: Whether the router's counts are a fourth result.

    Returns:
        The output; the auxiliary loss over the whole batch, or None if its factor is 0; and [devices, 1], how many
        tokens were routed to each device. Tokens were dropped if any of those is above the capacity.

    Raises:
        ValueError: The shapes or the router's options do not fit, or the EP size does not divide the experts. Or the
            router is differentiated, and its options give it no gradient.
    """
    if cudnn_native_weight_layout:
        raise NotImplementedError("cudnn_native_weight_layout is not supported. Pass wi as [experts, hidden, 2 * ffn].")
    routing = score_function, use_pre_softmax, num_groups, group_topk, scaling_factor, aux_loss_coeff
    router = make_router(num_experts, "num_experts_per_tok", num_experts_per_tok, *routing)
    activation = GatedActivation.named("activation_type", activation_type)
    hidden_names = wi_0_checkpoint_name, wi_1_checkpoint_name
    names = experts_api.checkpoint_names([dispatch_checkpoint_name], hidden_names, [wo_checkpoint_name])
    axes = input_axes, wi_kernel_axes, wo_kernel_axes
    options = ExpertOptions(activation, False, headroom, recv_capacity_per_rank, quantizer_sets, names, *axes)
    with roles_if_there_is_a_mesh(mesh_resource):
        x = experts_api.checked_tokens(x)
        is_real = checked_mask(mask, x.shape[:-1])
        if mask is not None:  # So that not even a NaN in padding reaches the router's gradient.
            x = jnp.where(is_real[..., None], x, 0)
        expert_bias = checked_expert_bias(router, expert_bias)
        gate = arguments.shaped("gate_kernel", gate_kernel, (x.shape[-1], router.experts), "[hidden, experts]")
        given = math.ceil(router.experts / experts_api.devices_with_other_experts())
        parameters = experts_api.checked_parameters(x.shape[-1], given, wi, wo, wi_0_bias, wi_1_bias, wo_bias)
        spread = Spread(router.per_token, router.groups, router.groups_kept, is_distinct=True)
        x, experts = experts_api.planned(options, x, parameters, router.experts, spread, (gate, expert_bias, mask))
        mesh = experts.plan.mesh
        gate = trainable(router, "num_experts_per_tok", gate)
        gate = constrain(gate, experts_api.logical_layout("gate_kernel_axes", gate_kernel_axes, gate), mesh)
        (y, aux_loss, received), counts = block.route_and_apply(
            router, experts, x, is_real, gate, expert_bias, parameters
        )
        results = retype(y, typed_layout(x), mesh), None if aux_loss is None else aux_loss.astype(dtype), received
        return (*results, counts) if return_tokens_per_expert else results
