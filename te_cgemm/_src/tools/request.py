"""What `check`, `bench` and `explain` are asked to run. This imports no JAX, so that nonsense is refused at once."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, get_args

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.registry import all_ops, layer_names
from te_cgemm._src.core.workload.shapes import DEEP, PRESETS, Shapes, require_multiples, suits_cudnn
from te_cgemm._src.core.workload.sizing import MeshSizes, SizeFlags, Sizing, round_up
from te_cgemm._src.tools.flags import Backend, Dtype, Layer, flag, size
from te_cgemm._src.tools.models.config import read_config

_FOR_EXPERTS = ("expert_parallel_size", "experts", "experts_per_token")
_FOR_GPT = ("heads", "kv_heads", "vocabulary", "remat")
_WITH_EXPERTS = "--layer " + " or ".join(name for name, op in layer_names().items() if op.sizing.has_experts)
Recipe = Literal["Float8CurrentScaling", "DelayedScaling", "MXFP8BlockScaling"]
Remat = Literal["none", "minimal", "full"]
Collective = Literal["all_gather", "reduce_scatter"]


@dataclass(frozen=True)
class Request(abc.ABC):
    """The flags that `check`, `bench` and `explain` share. A flag that is None leaves the choice to the platform."""

    collective_type: Annotated[Collective | None, flag("Only the dense layer with this collective.")] = None
    quantize_recipe: Annotated[Recipe | None, flag("Run the GEMMs in FP8.")] = None
    tensor_parallel_size: Annotated[int | None, size("The TPSP size. DP takes the other devices.")] = None
    enable_data_parallel: Annotated[bool, flag("Insist on DP of 2 or more.", "--enable-data-parallel")] = False
    batch_size: Annotated[int | None, size("The global batch.")] = None
    seq_len: Annotated[int | None, size("Tokens in a sequence.")] = None
    hidden_in: Annotated[int | None, size("Input features.")] = None
    hidden_out: Annotated[int | None, size("Output features, or the MLP's inner features.")] = None
    config: Annotated[Path | None, flag("Take the sizes from a Hugging Face config.json.", panel="Sizes")] = None
    expert_parallel_size: Annotated[int | None, size(f"The EP size, with {_WITH_EXPERTS}.")] = None
    experts: Annotated[int | None, size(f"How many there are, with {_WITH_EXPERTS}.")] = None
    experts_per_token: Annotated[int | None, size("How many of them each token is assigned to.")] = None

    def __post_init__(self) -> None:
        if self.has_experts:
            self._refuse(("collective_type",), f"without {_WITH_EXPERTS}")
        else:
            self._refuse(_FOR_EXPERTS, f"with {_WITH_EXPERTS}")
        if self.configured and _has_experts(self.configured) != self.has_experts:
            if self.has_experts:
                raise UsageError(
                    f"--config {self.config} describes a model without experts. Leave {_WITH_EXPERTS} out."
                )
            raise UsageError(f"--config {self.config} describes a mixture of experts. Give only {_WITH_EXPERTS}.")
        for name in self.layer_names:
            op = layer_names()[name]
            if op.sizing.has_experts != self.has_experts:
                raise UsageError(f"{_WITH_EXPERTS} needs a mesh of its own. Check the other layers in another command.")
            if self.quantize_recipe not in (None, *op.recipes):
                remedy = (
                    f"Give --quantize-recipe {' or '.join(op.recipes)}" if op.recipes else "Leave --quantize-recipe out"
                )
                raise UsageError(f"--layer {name} lacks FP8 with {self.quantize_recipe}. {remedy}.")

    @property
    @abc.abstractmethod
    def layer_names(self) -> Sequence[str]:
        """The layers that were asked for, or else the default ones."""

    @abc.abstractmethod
    def shapes(self, devices: int, platform: str) -> Shapes:
        """Return the sizes, or raise a `UsageError` if they do not suit the mesh."""

    @cached_property
    def configured(self) -> Shapes | None:
        return read_config(self.config) if self.config else None

    @property
    def kinds(self) -> list[str]:
        """The layers to run, each with its collective if it takes one, as in "dense-all_gather"."""
        collectives = [self.collective_type] if self.collective_type else get_args(Collective)
        kinds = []
        for name in self.layer_names:
            layer = next(layer for layer in layer_names()[name].layers if layer.name == name)
            kinds += [f"{name}-{collective}" for collective in collectives] if layer.takes_collective else [name]
        return kinds

    @property
    def sizing(self) -> Sizing:
        """The sizing of the first layer. All layers of one command have the same sizes."""
        return layer_names()[self.layer_names[0]].sizing

    @property
    def has_experts(self) -> bool:
        return self.sizing.has_experts

    def mesh(self, devices: int) -> MeshSizes:
        if not self.has_experts:
            return MeshSizes(*self._split(devices, self.tensor_parallel_size))
        # EP takes the place that TP has for the other layers, and TP is 1 unless it is given.
        rest, tpsp = self._split(devices, self.tensor_parallel_size or 1)
        dp, ep = self._split(rest, self.expert_parallel_size or self._usual_ep(rest), "expert")
        return MeshSizes(dp, tpsp, ep=ep)

    def bytes_per_device(self, devices: int, platform: str) -> int:
        return self.sizing.bytes_per_device(self.shapes(devices, platform), self.mesh(devices))

    def _default_layers(self, has_experts: bool) -> list[str]:
        layers = [
            layer for op in all_ops() if op.sizing.has_experts == has_experts for layer in op.layers if layer.is_default
        ]
        fitting = [layer for layer in layers if layer.takes_collective or not self.collective_type]
        return [layer.name for layer in fitting or layers]

    def _size_flags(self, platform: str, usual: Shapes | None) -> SizeFlags:
        return SizeFlags(
            self.kinds,
            platform,
            in_fp8=bool(self.quantize_recipe),
            model=self.configured or usual,
            batch=self.batch_size,
            sequence=self.seq_len,
            hidden=self.hidden_in,
            ffn=self.hidden_out,
            experts=self.experts,
            experts_per_token=self.experts_per_token,
        )

    def _usual_ep(self, devices: int) -> int | None:
        return None

    def _refuse(self, names: Sequence[str], condition: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} works only {condition}. Leave it out.")

    def _split(self, devices: int, inner: int | None, axis: str = "tensor") -> tuple[int, int]:
        """Return the size of DP and that of the inner axis."""
        option = f"--{axis}-parallel-size"
        if inner is None:
            inner = devices // 2 if devices % 2 == 0 and (devices >= 4 or self.enable_data_parallel) else devices
        if devices % inner:
            sizes = ", ".join(str(size) for size in range(1, min(devices, 1024) + 1) if devices % size == 0)
            raise UsageError(f"{option} {inner} does not divide the {devices} devices. Give one of {sizes}.")
        if self.enable_data_parallel and inner == devices:
            raise UsageError(f"--enable-data-parallel: {axis[0].upper()}P takes all {devices} devices. Lower {option}.")
        return devices // inner, inner


@dataclass(frozen=True)
class CheckRequest(Request):
    layer: Annotated[list[Layer] | None, flag("May be repeated. Default: a dense layer and an MLP.")] = None
    backend: Annotated[list[Backend] | None, flag("May be repeated. Default: all that auto may pick here.")] = None
    dtype: Annotated[list[Dtype] | None, flag("May be repeated. Default: bfloat16.")] = None
    seed: Annotated[int, flag("Chooses the operands and cotangents.", min=0)] = 0

    @property
    def layer_names(self) -> Sequence[str]:
        return self.layer or self._default_layers(_has_experts(self.configured))

    def shapes(self, devices: int, platform: str) -> Shapes:
        return self.sizing.for_check(self._size_flags(platform, None), self.mesh(devices))


@dataclass(frozen=True)
class SpeedRequest(Request):
    """The flags that `bench` and `explain` share."""

    layer: Annotated[Layer | None, flag("Default: bench a dense layer and an MLP, and explain the MLP.")] = None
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
        if self.config and (self.preset or self.model == "deep"):
            raise UsageError("--config gives the sizes, so it takes neither --preset nor --model deep. Leave one out.")
        super().__post_init__()
        if self.preset and _has_experts(PRESETS[self.preset]) != self.has_experts:
            fitting = " or ".join(name for name, shapes in PRESETS.items() if _has_experts(shapes) == self.has_experts)
            raise UsageError(f"--preset {self.preset} does not fit {self.model or self.layer}. Give {fitting}.")
        if self.model:
            self._refuse(("layer", "collective_type", "quantize_recipe"), "without --model")
        else:
            self._refuse(("fsdp_size", "layers"), "with --model")
        if self.model != "gpt":
            self._refuse(_FOR_GPT, "with --model gpt")

    @property
    def layer_names(self) -> Sequence[str]:
        if self.layer:
            return [self.layer]
        return self._default_layers(not self.model and _has_experts(self.configured or PRESETS.get(self.preset or "")))

    @property
    def names_a_whole_block(self) -> bool:
        """Whether it gives a dense model's sizes, and asks for no single layer of it."""
        return bool(self.config or self.preset) and not (self.layer or self.collective_type or self.has_experts)

    @property
    def group_size(self) -> int | None:
        """The number of devices that send to each other, if it is given."""
        return self.expert_parallel_size if self.has_experts else self.tensor_parallel_size

    def mesh(self, devices: int) -> MeshSizes:
        """Layers take one TPSP group unless told otherwise, and models shard their parameters."""
        if self.has_experts:
            return super().mesh(devices)
        tpsp = self.tensor_parallel_size
        if tpsp is None and self.model == "deep":
            tpsp = 1
        elif tpsp is None and not self.enable_data_parallel and (self.fsdp_size or not self.model):
            tpsp = max(1, devices // (self.fsdp_size or 1))
        groups, tpsp = self._split(devices, tpsp)
        if not self.model:
            return MeshSizes(groups, tpsp)
        fsdp = self.fsdp_size or (max(1, groups // 2) if self.enable_data_parallel else groups)
        if groups % fsdp:
            raise UsageError(
                f"--fsdp-size {fsdp} does not divide the {groups} groups of TP {tpsp}. Give one that does."
            )
        return MeshSizes(groups // fsdp, tpsp, fsdp=fsdp)

    def shapes(self, devices: int, platform: str) -> Shapes:
        if self.model:
            return self._model_shapes(self.mesh(devices), platform)
        return self.sizing.for_speed(self._size_flags(platform, PRESETS.get(self.preset or "")), self.mesh(devices))

    def bytes_per_device(self, devices: int, platform: str) -> int:
        if not self.model:
            return super().bytes_per_device(devices, platform)
        mesh = self.mesh(devices)
        shapes = self.shapes(devices, platform)
        tokens = shapes.batch // mesh.dp * shapes.sequence
        state = 16 * shapes.hidden * (4 * shapes.hidden + 2 * shapes.ffn)
        saved = 4 * tokens * (shapes.hidden + shapes.ffn)
        total = shapes.layers * (state + saved)
        if self.model == "gpt":
            total += 4 * tokens * shapes.vocabulary
            if not (platform == "gpu" and self.dtype != "float32" and suits_cudnn(shapes.sequence, shapes.head_size)):
                total += 4 * tokens * shapes.heads * shapes.sequence  # One layer's attention scores.
        return total // (mesh.devices // mesh.dp)

    def _model_shapes(self, mesh: MeshSizes, platform: str) -> Shapes:
        if self.model == "deep":
            usual = DEEP
        else:
            usual = self.configured or PRESETS[self.preset or ("tiny" if platform == "cpu" else "gpt2")]
        groups = mesh.devices // mesh.tpsp
        shapes = usual.overridden(
            batch=self.batch_size or round_up(usual.batch, groups),
            sequence=self.seq_len,
            hidden=self.hidden_in,
            ffn=self.hidden_out,
            **{name: getattr(self, name) for name in ("layers", *_FOR_GPT)},
        )
        shapes.require_fit(groups, mesh.tpsp)
        require_multiples("FSDP", mesh.fsdp or 1, hidden_in=shapes.hidden)
        if self.model == "gpt" and shapes.kv_heads % mesh.tpsp:
            raise UsageError(
                f"The model has {shapes.kv_heads} KV heads: give a --tensor-parallel-size that divides that."
            )
        return shapes

    def _usual_ep(self, devices: int) -> int | None:
        experts = self.experts or (self.configured or PRESETS[self.preset or self.sizing.preset]).router.num_experts
        return None if self.enable_data_parallel else math.gcd(devices, experts)


def _has_experts(shapes: Shapes | None) -> bool:
    return bool(shapes and shapes.router.num_experts)
