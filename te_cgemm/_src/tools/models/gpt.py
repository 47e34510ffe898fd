"""A decoder-only transformer whose attention and MLP are both tensor- and sequence-parallel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.core.collective_op import CollectiveOp, CollectiveOpSet
from te_cgemm._src.core.logical import with_sharding_constraint_by_logical_axes as constrain
from te_cgemm._src.core.mesh import DP_AXIS, FSDP_AXIS, TPSP_AXIS
from te_cgemm._src.core.remat import te_gemms_saveable
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.fp8.sets import NVTE_FP8_COLLECTION_NAME
from te_cgemm._src.ops.cross_entropy.api import linear_cross_entropy
from te_cgemm._src.ops.linear.api.dense import dense
from te_cgemm._src.ops.linear.api.norm import normalize
from te_cgemm._src.tools.models.attention import causal_attention
from te_cgemm.flax import DenseGeneral, LayerNormDenseGeneral, LayerNormMLP

# The one table of shardings. The mesh is `make_mesh(dp=..., fsdp=..., tpsp=...)`.
RULES = (
    ("batch", (DP_AXIS, FSDP_AXIS)),
    ("sequence", TPSP_AXIS),
    ("heads", TPSP_AXIS),
    ("mlp", TPSP_AXIS),
    ("vocabulary", TPSP_AXIS),
    ("embed", FSDP_AXIS),
)
TOKENS = ("batch", "sequence", None)
EPSILON = 1e-5
_HEAD_AXES = ("embed", "vocabulary")
_VOCABULARY_MULTIPLE = 384  # So that every usual TP size divides the table.
_INIT = nn.initializers.normal(0.02)


def _op(wanted: CollectiveOp, collective: bool) -> CollectiveOp:
    return wanted if collective else CollectiveOp.NONE


class Block(nn.Module):
    shapes: Shapes
    collective: bool

    @nn.compact
    def __call__(self, x: jax.Array, no_input: None) -> tuple[jax.Array, None]:
        s = self.shapes
        common: dict[str, Any] = {"use_bias": not s.gated, "kernel_init": _INIT}
        norm: dict[str, Any] = {"layernorm_type": s.norm_type, "epsilon": EPSILON, "scale_axes": (), "ln_bias_axes": ()}
        # Each KV head lies beside the query heads that use it, so one gather serves all and TPSP keeps them together.
        qkv = LayerNormDenseGeneral(
            (s.kv_heads, s.heads // s.kv_heads + 2, s.head_size),
            kernel_axes=("embed", "heads", None, None),
            bias_axes=("heads", None, None),
            dot_input_axes=TOKENS,
            collective_op=_op(CollectiveOp.ALL_GATHER, self.collective),
            name="qkv",
            **common | norm,
        )
        out = DenseGeneral(
            s.hidden,
            axis=(-2, -1),
            kernel_axes=("heads", None, "embed"),
            input_axes=("batch", None, "heads", None),
            collective_op=_op(CollectiveOp.REDUCE_SCATTER, self.collective),
            name="out",
            **common,
        )
        mlp = LayerNormMLP(
            s.ffn,
            activations=("silu", "linear") if s.gated else ("gelu",),
            bias_axes_2=(),
            layernorm_input_axes=TOKENS,
            dot_1_input_axes=TOKENS,
            dot_2_input_axes=("batch", None, "mlp"),
            collective_gemm=self.collective,
            name="mlp",
            **common | norm,
        )

        def attend(x: jax.Array) -> jax.Array:
            return out(causal_attention(qkv(x)[0], ("batch", None, "heads"), may_fuse=not self.is_initializing()))

        attended, overlapped_mlp = mlp.overlap_with(attend, x)
        x += attended
        y, _ = overlapped_mlp(x)
        return constrain(x + y, TOKENS), None


class Gpt(nn.Module):
    """From tokens to float32 logits. The vocabulary is padded, with logits of minus infinity."""

    shapes: Shapes
    collective: bool = True
    dtype: Any = jnp.bfloat16

    def __call__(self, tokens: jax.Array) -> jax.Array:
        logits = constrain(self._logits(*self._features(tokens)).astype(jnp.float32), ("batch", None, "vocabulary"))
        return jnp.where(jnp.arange(logits.shape[-1]) < self.shapes.vocabulary, logits, -jnp.inf)

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        (x, head), vocabulary = self._features(batch["tokens"]), self.shapes.vocabulary
        # Without collectives, this is the loss on whole logits.
        with collectives_off(collectives_off.value or not self.collective):
            return linear_cross_entropy(
                x, head, batch["targets"], reduction="mean", vocabulary_size=vocabulary, kernel_axes=_HEAD_AXES
            )

    @nn.nowrap
    def _logits(self, x: jax.Array, head: jax.Array) -> jax.Array:
        op_set = CollectiveOpSet.create(_op(CollectiveOp.ALL_GATHER, self.collective))
        return dense(x, head, contracting_dims=((2,), (0,)), kernel_axes=_HEAD_AXES, collective_op_set=op_set)

    @nn.compact
    def _features(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last norm's result, and the weights that turn it into logits."""
        s = self.shapes

        def param(name: str, init: Any, shape: tuple[int, ...], *axes: str | None) -> Any:
            return self.param(name, nn.with_logical_partitioning(init, axes), shape)

        table = param("embedding", _INIT, (padded_vocabulary(s), s.hidden), "vocabulary", "embed").astype(self.dtype)
        positions = param("positions", _INIT, (s.sequence, s.hidden), "sequence", "embed").astype(self.dtype)
        x = constrain(constrain(table, ("vocabulary", None))[tokens] + positions[: tokens.shape[1]], TOKENS)
        policy = {"minimal": te_gemms_saveable}.get(s.remat)
        blocks = nn.scan(
            Block if s.remat == "none" else nn.remat(Block, prevent_cse=False, policy=policy),
            variable_axes={"params": 0, NVTE_FP8_COLLECTION_NAME: 0},
            split_rngs={"params": True},
            length=s.layers,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = blocks(s, self.collective, name="blocks")(x, None)
        gamma = param("scale", nn.initializers.ones, (s.hidden,))
        beta = None if s.gated else param("ln_bias", nn.initializers.zeros, (s.hidden,))
        return normalize(x, gamma, beta, s.norm_type, False, EPSILON), table.T

    @nn.nowrap
    def example_batch(self) -> dict[str, jax.Array]:
        s = self.shapes
        tokens = jax.random.randint(jax.random.key(1), (s.batch, s.sequence + 1), 0, s.vocabulary)
        return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}

    @nn.nowrap
    def flops_per_step(self, causal: bool = False) -> int:
        """Of the matrix products, forward and backward, with nothing recomputed.

        Attention's count in full, or with `causal` at the half that the mask leaves.
        """
        s = self.shapes
        scores = (1 if causal else 2) * s.sequence * s.heads * s.head_size
        attention = 2 * s.hidden * (s.heads + s.kv_heads) * s.head_size + scores
        per_token = s.layers * (attention + (2 + s.gated) * s.hidden * s.ffn) + s.hidden * padded_vocabulary(s)
        return 6 * s.batch * s.sequence * per_token


def padded_vocabulary(shapes: Shapes) -> int:
    return math.ceil(shapes.vocabulary / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
