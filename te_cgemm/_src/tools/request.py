"""What `check`, `bench` and `explain` are asked to run. This imports no JAX, so that nonsense is refused at once."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.tools.flags import Backend, CheckedLayer, Dtype, flag, size
from te_cgemm._src.tools.models import mixtures
from te_cgemm._src.tools.models.config import read_config
from te_cgemm._src.tools.models.shapes import DEEP, PRESETS, Shapes, require_multiples, suits_cudnn

MLP, LOSS, MOE = "layernorm_mlp", "linear_cross_entropy", "moe"
_FOR_MOE = ("expert_parallel_size", "experts", "experts_per_token")
_FOR_GPT = ("heads", "kv_heads", "vocabulary", "remat")
Recipe = Literal["Float8CurrentScaling", "DelayedScaling", "MXFP8BlockScaling"]
Remat = Literal["none", "minimal", "full"]
Collective = Literal["all_gather", "reduce_scatter"]


@dataclass(frozen=True)
class Request(abc.ABC):
    """None leaves the choice to the platform."""

    collective_type: Annotated[Collective | None, flag("Only the dense layer with this collective.")] = None
    quantize_recipe: Annotated[Recipe | None, flag("Run the GEMMs in FP8.")] = None
    tensor_parallel_size: Annotated[int | None, size("The TPSP size. DP takes the other devices.")] = None
    enable_data_parallel: Annotated[bool, flag("Insist on DP of 2 or more.", "--enable-data-parallel")] = False
    batch_size: Annotated[int | None, size("The global batch.")] = None
    seq_len: Annotated[int | None, size("Tokens in a sequence.")] = None
    hidden_in: Annotated[int | None, size("Input features.")] = None
    hidden_out: Annotated[int | None, size("Output features, or the MLP's inner features.")] = None
    config: Annotated[Path | None, flag("Take the sizes from a Hugging Face config.json.", panel="Sizes")] = None
    expert_parallel_size: Annotated[int | None, size("The EP size, with --layer moe.")] = None
    experts: Annotated[int | None, size("How many there are, with --layer moe.")] = None
    experts_per_token: Annotated[int | None, size("How many of them a token visits.")] = None

    def __post_init__(self) -> None:
        for name in ("collective_type", "config") if self.is_mixture else _FOR_MOE:
            if getattr(self, name) is not None:
                only = "without" if self.is_mixture else "with"
                raise UsageError(f"--{name.replace('_', '-')} works only {only} --layer {MOE}. Leave it out.")
        if self.is_mixture and self.quantize_recipe not in (None, "Float8CurrentScaling"):
            raise UsageError(
                f"--layer {MOE} lacks {self.quantize_recipe}. Give --quantize-recipe Float8CurrentScaling."
            )

    @property
    @abc.abstractmethod
    def is_mixture(self) -> bool: ...

    @abc.abstractmethod
    def shapes(self, devices: int, platform: str) -> Shapes:
        """Raises if they do not suit the mesh."""

    def mesh(self, devices: int) -> tuple[int, int | None, int]:
        """The DP, FSDP and TPSP sizes. Only a model has an FSDP axis."""
        if ep := self.ep(devices):
            return devices // ep // (self.tensor_parallel_size or 1), None, self.tensor_parallel_size or 1
        dp, tpsp = self._split(devices, self.tensor_parallel_size)
        return dp, None, tpsp

    def ep(self, devices: int) -> int | None:
        """EP takes the place that TP has for the other layers, and TP is 1 unless it is given."""
        if not self.is_mixture:
            return None
        rest = self._split(devices, self.tensor_parallel_size or 1)[0]
        return self._split(rest, self.expert_parallel_size or self._usual_ep(rest), "expert")[1]

    def _usual_ep(self, devices: int) -> int | None:
        return None

    def _mixture(self, usual: Shapes, devices: int) -> Shapes:
        """`usual` has the batch of one device."""
        (dp, _, tpsp), ep = self.mesh(devices), self.ep(devices) or 1
        router = mixtures.resized(usual.router, self.experts, self.experts_per_token)
        batch, sequence = self.batch_size or usual.batch * dp * ep, self.seq_len or _rounded_up(usual.sequence, tpsp)
        require_multiples("EP", ep, experts=router.num_experts)
        require_multiples("DP x EP", dp * ep, batch_size=batch)
        require_multiples("TP", tpsp, seq_len=sequence)
        return Shapes(self.hidden_in or usual.hidden, self.hidden_out or usual.ffn, batch, sequence, router=router)

    def bytes_per_device(self, devices: int, platform: str) -> int:
        """A generous estimate of a layer's peak: the reference, ours and the operands, much of it in float32."""
        (dp, _, tpsp), s = self.mesh(devices), self.shapes(devices, platform)
        if ep := self.ep(devices):
            visits = s.batch * s.sequence * s.router.num_experts_per_tok // devices
            return 16 * visits * (s.hidden + s.ffn) + 36 * s.hidden * s.ffn * s.router.num_experts // ep
        return int(4 * s.batch / dp * s.sequence * (s.hidden + s.ffn) * (1 + 2 / tpsp) + 24 * s.hidden * s.ffn / tpsp)

    def _kinds(self, functions: Sequence[str]) -> list[str]:
        """The layers of the catalogue, such as "dense-all_gather"."""
        ops = [self.collective_type] if self.collective_type else ["all_gather", "reduce_scatter"]
        functions = functions or ["dense", *[MLP] * (not self.collective_type)]
        return list(
            dict.fromkeys(name if name in (MLP, LOSS, MOE) else f"{name}-{op}" for name in functions for op in ops)
        )

    def _split(self, devices: int, tpsp: int | None, axis: str = "tensor") -> tuple[int, int]:
        flag = f"--{axis}-parallel-size"
        if tpsp is None:
            tpsp = devices // 2 if devices % 2 == 0 and (devices >= 4 or self.enable_data_parallel) else devices
        if devices % tpsp:
            sizes = ", ".join(str(each) for each in range(1, min(devices, 1024) + 1) if devices % each == 0)
            raise UsageError(f"{flag} {tpsp} does not divide the {devices} devices. Give one of {sizes}.")
        if self.enable_data_parallel and tpsp == devices:
            raise UsageError(f"--enable-data-parallel: {axis[0].upper()}P takes all {devices} devices. Lower {flag}.")
        return devices // tpsp, tpsp


@dataclass(frozen=True)
class CheckRequest(Request):
    layer: Annotated[list[CheckedLayer] | None, flag("May be repeated. Default: dense and layernorm_mlp.")] = None
    backend: Annotated[list[Backend] | None, flag("May be repeated. Default: all that auto may pick here.")] = None
    dtype: Annotated[list[Dtype] | None, flag("May be repeated. Default: bfloat16.")] = None
    seed: Annotated[int, flag("Chooses the operands and cotangents.", min=0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_mixture and set(self.kinds) != {MOE}:
            raise UsageError(f"--layer {MOE} needs a mesh of its own. Check the other layers in another command.")
        if LOSS in (self.layer or ()) and self.quantize_recipe:
            raise UsageError(f"--layer {LOSS} has no FP8. Check it without --quantize-recipe.")

    @property
    def kinds(self) -> list[str]:
        return self._kinds(self.layer or ())

    @property
    def is_mixture(self) -> bool:
        return MOE in (self.layer or ())

    def shapes(self, devices: int, platform: str) -> Shapes:
        if ep := self.ep(devices):
            usual = mixtures.for_check(devices, ep, platform)
            return mixtures.within_the_oracles_reach(self._mixture(usual, devices))
        dp, _, tpsp = self.mesh(devices)
        # On CPU no two sizes are equal, so that a transpose cannot hide. On GPU they are Transformer Engine's.
        unit = tpsp * (32 if self.quantize_recipe else 16)
        # Without MXFP8's blocks of 32 tokens, the pipeline's pieces are unequal even in so short a sequence.
        sequence = tpsp * (32 if self.quantize_recipe else 28)
        usual = PRESETS["te"] if platform == "gpu" else Shapes(3 * unit, 5 * unit, 4, sequence)
        model = read_config(self.config) if self.config else None
        hidden = self.hidden_in or (model.hidden if model else _rounded_up(usual.hidden, tpsp))
        ffn = self.hidden_out or (model.ffn if model else _rounded_up(usual.ffn, tpsp))
        batch = self.batch_size or _rounded_up(usual.batch, dp)
        scatters = [kind.endswith("reduce_scatter") for kind in self.kinds]
        require_multiples("DP", dp, batch_size=batch)
        require_multiples("TP", tpsp, hidden_in=hidden * any(scatters), hidden_out=ffn * (not all(scatters)))
        return Shapes(hidden, ffn, batch, self.seq_len or _rounded_up(usual.sequence, tpsp), gated=True)


@dataclass(frozen=True)
class SpeedRequest(Request):
    """For `bench` and `explain`."""

    layer: Annotated[Literal["dense", "layernorm_mlp", "moe"] | None, flag("Default: bench both, explain the MLP.")] = (
        None
    )
    model: Annotated[Literal["gpt", "deep"] | None, flag("A whole training step, and not single layers.")] = None
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], flag("Of the activations.")] = "bfloat16"
    preset: Annotated[str | None, flag(f"Start from these sizes: {', '.join(PRESETS)}.", panel="Sizes")] = None
    fsdp_size: Annotated[int | None, size("The FSDP size, with --model.")] = None
    layers: Annotated[int | None, size("The model's depth.")] = None
    heads: Annotated[int | None, size("Attention's query heads, with --model gpt.")] = None
    kv_heads: Annotated[int | None, size("Its key and value heads.")] = None
    vocabulary: Annotated[int | None, size("The number of distinct tokens, with --model gpt.")] = None
    remat: Annotated[Remat | None, flag("What a block recomputes: nothing, all but its GEMMs, or all.")] = None

    def __post_init__(self) -> None:
        if self.preset not in (None, *PRESETS):
            raise UsageError(f"--preset is {self.preset!r}: give one of {', '.join(PRESETS)}.")
        super().__post_init__()
        if self.preset and (self.model or self.layer) and self._preset_has_experts != (self.layer == MOE):
            fitting = " or ".join(
                name for name, each in PRESETS.items() if bool(each.router.num_experts) == (self.layer == MOE)
            )
            raise UsageError(f"--preset {self.preset} does not fit {self.model or self.layer}. Give {fitting}.")
        for name in ("layer", "collective_type", "quantize_recipe") if self.model else ("fsdp_size", "layers"):
            if getattr(self, name) is not None:
                only = "without" if self.model else "with"
                raise UsageError(f"--{name.replace('_', '-')} works only {only} --model. Leave it out.")
        for name in _FOR_GPT if self.model != "gpt" else ():
            if getattr(self, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} works only with --model gpt. Add that, or leave it out.")
        if self.config and (self.preset or self.model == "deep"):
            raise UsageError("--config gives the sizes, so it takes neither --preset nor --model deep. Leave one out.")

    @property
    def kinds(self) -> list[str]:
        return [MOE] if self.is_mixture else self._kinds([self.layer] if self.layer else [])

    @property
    def is_mixture(self) -> bool:
        return self.layer == MOE or self._preset_has_experts

    @property
    def group_size(self) -> int | None:
        """That of the devices which send to each other, if it is given."""
        return self.expert_parallel_size if self.is_mixture else self.tensor_parallel_size

    @property
    def _preset_has_experts(self) -> bool:
        return bool(self.preset and PRESETS[self.preset].router.num_experts)

    def _usual_ep(self, devices: int) -> int | None:
        experts = self.experts or self._experts_preset("gpu").router.num_experts
        return None if self.enable_data_parallel else math.gcd(devices, experts)

    def _experts_preset(self, platform: str) -> Shapes:
        return mixtures.TINY if platform == "cpu" and not self.preset else PRESETS[self.preset or "mixtral-8x7b"]

    def mesh(self, devices: int) -> tuple[int, int | None, int]:
        """Layers take one TPSP group unless told otherwise, and models shard their parameters."""
        if self.is_mixture:
            return super().mesh(devices)
        tpsp = self.tensor_parallel_size
        if tpsp is None and self.model == "deep":
            tpsp = 1
        elif tpsp is None and not self.enable_data_parallel and (self.fsdp_size or not self.model):
            tpsp = max(1, devices // (self.fsdp_size or 1))
        rest, tpsp = self._split(devices, tpsp)
        if not self.model:
            return rest, None, tpsp
        if rest % (fsdp := self.fsdp_size or (max(1, rest // 2) if self.enable_data_parallel else rest)):
            raise UsageError(f"--fsdp-size {fsdp} does not divide the {rest} groups of TP {tpsp}. Give one that does.")
        return rest // fsdp, fsdp, tpsp

    def shapes(self, devices: int, platform: str) -> Shapes:
        if self.is_mixture:
            return self._mixture(self._experts_preset(platform), devices)
        _, fsdp, tpsp = self.mesh(devices)
        usual = PRESETS[self.preset or ("tiny" if platform == "cpu" else "gpt2" if self.model else "te")]
        usual = DEEP if self.model == "deep" else read_config(self.config) if self.config else usual
        batch = self.batch_size or _rounded_up(usual.batch, devices // tpsp)
        sizes = {name: getattr(self, name) for name in ("layers", *_FOR_GPT)}
        s = usual.overridden(batch=batch, sequence=self.seq_len, hidden=self.hidden_in, ffn=self.hidden_out, **sizes)
        s.require_fit(devices // tpsp, tpsp)
        require_multiples("FSDP", fsdp or 1, hidden_in=s.hidden)
        if self.model == "gpt" and s.kv_heads % tpsp:
            raise UsageError(f"The model has {s.kv_heads} KV heads: give a --tensor-parallel-size that divides that.")
        return s

    def bytes_per_device(self, devices: int, platform: str) -> int:
        (dp, fsdp, tpsp), s = self.mesh(devices), self.shapes(devices, platform)
        if fsdp is None:
            return super().bytes_per_device(devices, platform)
        state, saved = 16 * s.hidden * (4 * s.hidden + 2 * s.ffn), 4 * s.batch // dp * s.sequence * (s.hidden + s.ffn)
        is_fused = platform == "gpu" and self.dtype != "float32" and suits_cudnn(s.sequence, s.head_size)
        widths = s.vocabulary + s.heads * s.sequence * (not is_fused)  # Of a token's logits, and one layer's scores.
        scores = 4 * s.batch // dp * s.sequence * widths * (self.model == "gpt")
        return (s.layers * (state + saved) + scores) // (fsdp * tpsp)


def _rounded_up(length: int, parts: int) -> int:
    return math.ceil(length / parts) * parts
