"""From the commands' flags to the sizes of a workload. This imports no JAX."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from te_cgemm._src.core.workload.shapes import PRESETS, Shapes, require_multiples


class MeshSizes(NamedTuple):
    """The size of each axis. None means that the mesh lacks it."""

    dp: int
    tpsp: int
    ep: int | None = None
    fsdp: int | None = None

    @property
    def devices(self) -> int:
        return math.prod(size or 1 for size in self)


class SizeFlags(NamedTuple):
    """What a command was asked for. None leaves a size to the op."""

    kinds: Sequence[str]  # The layers, each with its collective if it takes one, as in "dense-all_gather".
    platform: str
    in_fp8: bool
    model: Shapes | None  # From `--preset` or `--config`.
    batch: int | None
    sequence: int | None
    hidden: int | None
    ffn: int | None
    experts: int | None
    experts_per_token: int | None


class Sizing:
    """The sizes of layers whose collectives are over TPSP. Each method raises a `UsageError` for sizes that misfit."""

    has_experts = False  # If it does, its collectives are over EP, and it takes the flags for experts.
    preset = "te"  # The usual sizes on GPUs.

    def for_check(self, flags: SizeFlags, mesh: MeshSizes) -> Shapes:
        tpsp = mesh.tpsp
        # On CPU no two sizes are equal, so that a transpose cannot hide. On GPU they are Transformer Engine's.
        unit = tpsp * (32 if flags.in_fp8 else 16)
        # Without MXFP8's blocks of 32 tokens, the pipeline's pieces are unequal even in so short a sequence.
        sequence = tpsp * (32 if flags.in_fp8 else 28)
        usual = PRESETS[self.preset] if flags.platform == "gpu" else Shapes(3 * unit, 5 * unit, 4, sequence)
        hidden = flags.hidden or (flags.model.hidden if flags.model else round_up(usual.hidden, tpsp))
        ffn = flags.ffn or (flags.model.ffn if flags.model else round_up(usual.ffn, tpsp))
        batch = flags.batch or round_up(usual.batch, mesh.dp)
        require_multiples("DP", mesh.dp, batch_size=batch)
        splits_hidden = [kind.endswith("reduce_scatter") for kind in flags.kinds]
        if any(splits_hidden):
            require_multiples("TP", tpsp, hidden_in=hidden)
        if not all(splits_hidden):
            require_multiples("TP", tpsp, hidden_out=ffn)
        return Shapes(hidden, ffn, batch, flags.sequence or round_up(usual.sequence, tpsp), gated=True)

    def for_speed(self, flags: SizeFlags, mesh: MeshSizes) -> Shapes:
        usual = self.usual(flags)
        batch = flags.batch or round_up(usual.batch, mesh.dp)
        shapes = usual.overridden(batch=batch, sequence=flags.sequence, hidden=flags.hidden, ffn=flags.ffn)
        shapes.require_fit(mesh.dp, mesh.tpsp)
        return shapes

    def usual(self, flags: SizeFlags) -> Shapes:
        """Return the sizes that `bench` and `explain` start from."""
        return flags.model or PRESETS["tiny" if flags.platform == "cpu" else self.preset]

    def bytes_per_device(self, shapes: Shapes, mesh: MeshSizes) -> int:
        """Return a generous estimate of the peak: the reference, ours and the operands, much of it in float32."""
        activations = 4 * shapes.batch / mesh.dp * shapes.sequence * (shapes.hidden + shapes.ffn) * (1 + 2 / mesh.tpsp)
        return int(activations + 24 * shapes.hidden * shapes.ffn / mesh.tpsp)


def round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
