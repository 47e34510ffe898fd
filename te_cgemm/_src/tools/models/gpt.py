"""A decoder-only transformer whose attention and MLP are both tensor- and sequence-parallel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.core.collective_op import CollectiveOp, CollectiveOpSet
from te_cgemm._src.core.logical import with_sharding_constraint_by_logical_axes as constrain
from te_cgemm._src.core.mesh import DP_AXIS, FSDP_AXIS, TPSP_AXIS
from te_cgemm._src.core.remat import te_gemms_saveable
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.fp8.sets import NVTE_FP8_COLLECTION_NAME
from te_cgemm._src.ops.cross_entropy.api import linear_cross_entropy
from te_cgemm._src.ops.interleave.api import interleave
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
    """One pre-norm transformer block, in the form that `nn.scan` takes. Its input and output are seq-sharded."""

    shapes: Shapes
    collective: bool

    @nn.compact
    def __call__(self, x: jax.Array, no_input: None) -> tuple[jax.Array, None]:
        shapes = self.shapes
        common: dict[str, Any] = {"use_bias": not shapes.gated, "kernel_init": _INIT}
        norm: dict[str, Any] = {
            "layernorm_type": shapes.norm_type,
            "epsilon": EPSILON,
            "scale_axes": (),
            "ln_bias_axes": (),
        }
        # Each KV head lies beside the query heads that use it, so one gather serves all and TPSP keeps them together.
        qkv = LayerNormDenseGeneral(
            (shapes.kv_heads, shapes.heads // shapes.kv_heads + 2, shapes.head_size),
            kernel_axes=("embed", "heads", None, None),
            bias_axes=("heads", None, None),
            dot_input_axes=TOKENS,
            collective_op=_op(CollectiveOp.ALL_GATHER, self.collective),
            name="qkv",
            **common | norm,
        )
        out = DenseGeneral(
            shapes.hidden,
            axis=(-2, -1),
            kernel_axes=("heads", None, "embed"),
            input_axes=("batch", None, "heads", None),
            collective_op=_op(CollectiveOp.REDUCE_SCATTER, self.collective),
            name="out",
            **common,
        )
        mlp = LayerNormMLP(
            shapes.ffn,
            activations=("silu", "linear") if shapes.gated else ("gelu",),
            bias_axes_2=(),
            layernorm_input_axes=TOKENS,
            dot_1_input_axes=TOKENS,
            dot_2_input_axes=("batch", None, "mlp"),
            collective_gemm=self.collective,
            name="mlp",
            **common | norm,
        )

        def attend(x: jax.Array) -> jax.Array:
            projected, _ = qkv(x)
            return out(
                causal_attention(
                    projected, ("batch", None, "heads"), shapes.rotary, may_fuse=not self.is_initializing()
                )
            )

        attended, overlapped_mlp = mlp.overlap_with(attend, x)
        x += attended
        y, _ = overlapped_mlp(x)
        return constrain(x + y, TOKENS), None


class Gpt(nn.Module):
    """A decoder-only transformer for Flax Linen, sharded over DP, FSDP and TPSP.

    Its blocks are scanned and interleaved. Apply it under `jax.set_mesh(mesh)` and
    `flax.linen.logical_axis_rules(RULES)`.

    Args:
        shapes: The model's sizes. `shapes.sequence` is the longest sequence that it takes.
        collective: Whether the layers overlap their collectives with their GEMMs. False leaves the communication to
            XLA, with the same parameters.
        dtype: The dtype of the activations and of the GEMMs. Parameters are created in float32.
    """

    shapes: Shapes
    collective: bool = True
    dtype: DTypeLike = jnp.bfloat16

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Return float32 logits of shape [batch, sequence, padded vocabulary]. The padding's are minus infinity.

        Args:
            tokens: Token ids of shape [batch, sequence].
        """
        x, head = self._features(tokens)
        logits = constrain(self._logits(x, head).astype(jnp.float32), ("batch", None, "vocabulary"))
        return jnp.where(jnp.arange(logits.shape[-1]) < self.shapes.vocabulary, logits, -jnp.inf)

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        """Return the mean cross-entropy of the targets. Call it as `model.apply(variables, batch, method="loss")`.

        Args:
            batch: The token ids "tokens" and "targets", each of shape [batch, sequence].
        """
        x, head = self._features(batch["tokens"])
        vocabulary = self.shapes.vocabulary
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
        """Return the last norm's result, and the weights that turn it into logits."""
        shapes = self.shapes

        def param(name: str, init: nn.initializers.Initializer, shape: tuple[int, ...], *axes: str | None) -> Any:
            return self.param(name, nn.with_logical_partitioning(init, axes), shape)

        table = param("embedding", _INIT, (padded_vocabulary(shapes), shapes.hidden), "vocabulary", "embed")
        table = table.astype(self.dtype)
        x = constrain(table, ("vocabulary", None))[tokens]
        if not shapes.rotary:
            positions = param("positions", _INIT, (shapes.sequence, shapes.hidden), "sequence", "embed")
            x += positions.astype(self.dtype)[: tokens.shape[1]]
        x = constrain(x, TOKENS)
        policy = te_gemms_saveable if shapes.remat == "minimal" else None
        blocks = nn.scan(
            Block if shapes.remat == "none" else nn.remat(Block, prevent_cse=False, policy=policy),
            variable_axes={"params": 0, NVTE_FP8_COLLECTION_NAME: 0},
            split_rngs={"params": True},
            length=shapes.layers,
            metadata_params={nn.PARTITION_NAME: None},
        )
        x, _ = interleave(blocks(shapes, self.collective, name="blocks"))(x, None)
        gamma = param("scale", nn.initializers.ones, (shapes.hidden,))
        beta = None if shapes.gated else param("ln_bias", nn.initializers.zeros, (shapes.hidden,))
        head = (
            table.T if shapes.tied else param("head_kernel", _INIT, table.shape[::-1], *_HEAD_AXES).astype(self.dtype)
        )
        return normalize(x, gamma, beta, shapes.norm_type, False, EPSILON), head

    @nn.nowrap
    def example_batch(self) -> dict[str, jax.Array]:
        """Return a fixed batch of random "tokens" and their "targets", each of shape [batch, sequence]."""
        shapes = self.shapes
        tokens = jax.random.randint(jax.random.key(1), (shapes.batch, shapes.sequence + 1), 0, shapes.vocabulary)
        return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}

    @nn.nowrap
    def flops_per_step(self, causal: bool = False) -> int:
        """Return the FLOPs of one step's matrix products, forward and backward, with nothing recomputed.

        Args:
            causal: Whether attention counts only the half of its scores that the mask leaves, and not all of them.
        """
        shapes = self.shapes
        # These count the multiply-adds of one token's forward pass.
        scores = (1 if causal else 2) * shapes.sequence * shapes.heads * shapes.head_size
        projections = 2 * shapes.hidden * (shapes.heads + shapes.kv_heads) * shapes.head_size
        mlp = (3 if shapes.gated else 2) * shapes.hidden * shapes.ffn
        logits = shapes.hidden * padded_vocabulary(shapes)
        per_token = shapes.layers * (projections + scores + mlp) + logits
        return 6 * shapes.batch * shapes.sequence * per_token


def padded_vocabulary(shapes: Shapes) -> int:
    """Return the number of rows in :class:`Gpt`'s embedding: the vocabulary, rounded up to a multiple of 384.

    Every usual TP size divides that.

    Args:
        shapes: The model's sizes.
    """
    return math.ceil(shapes.vocabulary / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
