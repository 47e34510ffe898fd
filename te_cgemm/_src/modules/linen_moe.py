"""The Linen MoE block. Fields keep Transformer Engine's order, and ours come last."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.config.contexts import MeshResource
from te_cgemm._src.fp8.recipes import as_recipe, current_recipe
from te_cgemm._src.fp8.sets import make_set
from te_cgemm._src.modules import parameters
from te_cgemm._src.modules.linen import Layer
from te_cgemm._src.modules.parameters import AxisNames, Initializer
from te_cgemm._src.ops.moe.api.experts import WI_AXES, WO_AXES
from te_cgemm._src.ops.moe.api.moe import moe
from te_cgemm._src.ops.moe.block import MoeResults
from te_cgemm._src.ops.moe.plan import HEADROOM

TOKENS_PER_EXPERT = "tokens_per_expert"


@public_in("te_cgemm.flax")
class MoEBlock(Layer):
    """:func:`te_cgemm.moe`, with its results and errors, on the parameters "gate_kernel", "wi" and "wo".

    Each call sows the router's counts in the collection "intermediates", as "tokens_per_expert".

    Args:
        intermediate_size: An expert's inner features.
        use_ffn_bias: Whether there are "wi_0_bias", "wi_1_bias" and "wo_bias".
        use_expert_routing_bias: Whether there is an "expert_bias", which is always in float32.
        kernel_init, bias_init, expert_bias_init: Initializers. The kernels' default is TE's truncated normal, whose
            fan-in counts all experts together.
        dtype: The dtype of the parameters and the auxiliary loss. The output has the input's.
        quantization_recipe: `Float8CurrentScaling` turns FP8 on. The default is that of the enclosing `autocast`.
        num_experts, num_experts_per_tok, activation_type, score_function, use_pre_softmax: As for the function.
        num_groups, group_topk, scaling_factor, aux_loss_coeff, recv_capacity_per_rank, headroom: As for the function.
        gate_kernel_axes, wi_kernel_axes, wo_kernel_axes, input_axes, mesh_resource: As for the function.
        dispatch_checkpoint_name, quant_before_fsdp_ag, use_cudnn_fusion, apply_topk_weights_early: As for the function.
    """

    num_experts: int = 8
    num_experts_per_tok: int = 2
    intermediate_size: int = 2048
    activation_type: str = "silu"
    score_function: Any = "softmax"
    use_pre_softmax: bool = False
    num_groups: int | None = None
    group_topk: int | None = None
    scaling_factor: float = 1.0
    use_expert_routing_bias: bool = False
    aux_loss_coeff: float = 0.0
    gate_kernel_axes: AxisNames = ()
    wi_kernel_axes: AxisNames = WI_AXES
    wo_kernel_axes: AxisNames = WO_AXES
    input_axes: AxisNames = ()
    mesh_resource: MeshResource | None = None
    quant_before_fsdp_ag: bool = False
    use_cudnn_fusion: bool = True
    apply_topk_weights_early: bool = False
    recv_capacity_per_rank: int | None = None
    dispatch_checkpoint_name: str | None = None
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros
    expert_bias_init: Initializer = nn.initializers.zeros
    use_ffn_bias: bool = False
    quantization_recipe: Any = None
    headroom: float = HEADROOM

    @nn.compact
    def __call__(self, inputs: jax.Array, mask: jax.Array | None = None) -> MoeResults:
        """Return the results of `moe`. `mask` is true for real tokens."""
        params = self._declare(parameters.of_moe(self, inputs.shape[-1]), self.dtype)
        overrides = {"mesh_resource": MeshResource()} if self._only_needs_shapes() else {}
        results, counts = apply_moe(self, params, inputs, mask=mask, **overrides)
        self.sow("intermediates", TOKENS_PER_EXPERT, counts)
        return results


def apply_moe(
    layer: MoEBlock, params: Mapping[str, Any], x: jax.Array, **overrides: Any
) -> tuple[MoeResults, jax.Array]:
    """Call `moe` with each of the layer's fields that is one of its options, and with `overrides` in their place."""
    recipe = as_recipe(layer.quantization_recipe) if layer.quantization_recipe else current_recipe()
    quantizers = make_set(recipe, lambda name, initial: initial)
    options = {name: getattr(layer, name) for name in (moe.__kwdefaults__ or {}) if hasattr(layer, name)}
    options |= {"num_experts": layer.num_experts, "num_experts_per_tok": layer.num_experts_per_tok}
    options |= overrides
    options |= {"quantizer_sets": (quantizers, quantizers), "return_tokens_per_expert": True}
    y, aux_loss, received, counts = moe(x, **params, **options)
    return (y, aux_loss, received), counts
