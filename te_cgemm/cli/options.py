"""The flags that several commands share. They keep the spellings of Transformer Engine's test scripts."""

import enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from te_cgemm import backends
from te_cgemm.models.shapes import PRESETS


class Platform(enum.StrEnum):
    cpu = enum.auto()
    gpu = enum.auto()


class Dtype(enum.StrEnum):
    bfloat16 = enum.auto()
    float16 = enum.auto()
    float32 = enum.auto()


class Collective(enum.StrEnum):
    all_gather = enum.auto()
    reduce_scatter = enum.auto()


class Recipe(enum.StrEnum):
    current = "Float8CurrentScaling"
    delayed = "DelayedScaling"
    blocks = "MXFP8BlockScaling"


class Layer(enum.StrEnum):
    dense = enum.auto()
    layernorm_mlp = enum.auto()


class Model(enum.StrEnum):
    gpt = enum.auto()
    deep = enum.auto()


if TYPE_CHECKING:
    Backend = str
else:
    Backend = enum.StrEnum("Backend", {name: name for name in (backends.AUTO, *backends.LISTED)})


def _job(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Job", show_default=False, **settings)


def _size(text: str) -> Any:
    return typer.Option(min=1, help=text, rich_help_panel="Sizes", show_default=False)


NumProcesses = Annotated[int | None, _job("--num-processes", "-n", min=1, help="How many ranks there are.")]
CoordinatorAddress = Annotated[str | None, _job(metavar="HOST:PORT", help="Where rank 0 listens.")]
ProcessId = Annotated[int | None, _job(min=0, help="This process's rank, if you start the ranks by hand.")]
LocalDeviceIds = Annotated[str | None, _job(metavar="I,J", help="This rank's GPUs, among those that it sees.")]
DevicesPerProcess = Annotated[int | None, _job(min=1, help="Devices for each rank.")]
PlatformFlag = Annotated[Platform | None, _job("--platform", help="Run on this platform, or fail.")]
ShareGpus = Annotated[bool, _job("--share-gpus", help="Let ranks share a GPU. Results hold; timings mean nothing.")]

TensorParallelSize = Annotated[int | None, _size("The TPSP size. DP takes the other devices.")]
EnableDataParallel = Annotated[
    bool, typer.Option("--enable-data-parallel", help="Insist on DP of 2 or more.", rich_help_panel="Sizes")
]
BatchSize = Annotated[int | None, _size("The global batch.")]
SeqLen = Annotated[int | None, _size("Tokens in a sequence.")]
HiddenIn = Annotated[int | None, _size("Input features.")]
HiddenOut = Annotated[int | None, _size("Output features, or the MLP's inner features.")]

FsdpSize = Annotated[int | None, _size("The FSDP size, with --model.")]
Layers = Annotated[int | None, _size("The model's depth.")]
Preset = Annotated[
    str | None, typer.Option(help=f"Start from these sizes: {', '.join(PRESETS)}.", rich_help_panel="Sizes")
]

ModelFlag = Annotated[Model | None, typer.Option("--model", help="A whole training step, and not single layers.")]
QuantizeRecipe = Annotated[Recipe | None, typer.Option(help="Run the GEMMs in FP8.")]
Timeout = Annotated[
    float, typer.Option(min=0.001, help="Seconds for the ranks to join, and for each case.", rich_help_panel="Job")
]
CollectiveType = Annotated[Collective | None, typer.Option(help="Only the dense layer with this collective.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of a table.")]
