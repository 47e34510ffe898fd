"""One call of an op, as dispatch asks about it."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from te_cgemm._src.compat.meshes import ambient_mesh, device_kind
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.choice import PIPELINE, Choice, Knob, everywhere
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.mesh import AnyMesh, Axes, roles_of
from te_cgemm._src.core.op import Op
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.hardware.known import hardware_of, kind_of


class Product(NamedTuple):
    """A collective with its GEMM. It is the part of a call that gets backends of its own."""

    collective: str
    weights_shape: tuple[int, ...]


NO_COLLECTIVE = CollectiveOp.NONE.value


class FallbackReason(NamedTuple):
    """Why a call is better left to XLA: it has no plan, or its plan would waste work."""

    cause: str
    remedy: str = ""  # Empty if only the input's size is at fault, as in decoding or on a dummy input.


class Proposal(NamedTuple):
    """What `auto` would take for a call."""

    choice: Choice | None  # None if plain JAX operations are best.
    reason: str
    warning: str = ""


class Likeness(NamedTuple):
    """The workload on which a call can be timed by itself."""

    kind: str
    shapes: Shapes  # Its batch is for one group of devices. All other axes of the call's mesh serve as DP.
    group: Mapping[str, Axes]  # For each axis of the workload's mesh but DP, the axes of the call's that it stands for.


@dataclass(frozen=True)
class Call(abc.ABC):
    """A call's static description. All ranks must get the same answers from it, and asking must change no state."""

    op: ClassVar[Op]
    mesh: AnyMesh | None
    tokens: tuple[int, ...]
    products: tuple[Product, ...]
    fallback: FallbackReason | None = field(default=None, kw_only=True)

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return what decides its speed on one device, as JSON. "products" has an entry for each, with its "op"."""

    @abc.abstractmethod
    def propose(self) -> Proposal:
        """Return the candidate with the least estimated time."""

    def refusals(self, backend: str, forced: bool) -> list[str]:
        """Return each reason, with its remedy, why the backend cannot run this call."""
        return []

    def configure(self, choice: Choice, forced: bool) -> Choice:
        """Return the choice with the settings that it leaves open filled in."""
        return choice

    def knobs(self, backend: str) -> Sequence[Knob]:
        """Return the backend's settings that are worth timing."""
        return ()

    def likeness(self) -> Likeness | None:
        """Return a workload whose call has the same key, if the op has one."""
        return None

    @property
    def can_take_turns(self) -> bool:
        """Whether it has transfers that `interleave` can hide, if it runs on the backend "xla"."""
        return False

    @property
    def plain_obstacle(self) -> str:
        """Why it cannot run as plain JAX operations, if it cannot."""
        return obstacle_to_xla()

    @property
    def key(self) -> str:
        """The JSON under which a choice is saved or tuned. Calls that share it take equally long."""
        mesh = self.mesh
        devices = (
            {"device": device_kind(mesh), "devices": mesh.size} if mesh else {"device": kind_of(None), "devices": 1}
        )
        return json.dumps(devices | self.describe())


def obstacle_to_xla() -> str:
    """Return why XLA cannot partition a TPSP layer that is called here, if it cannot."""
    mesh = ambient_mesh()
    if mesh and not set(roles_of(mesh).tpsp).isdisjoint(mesh.manual_axes):
        return "XLA cannot take it over inside a shard_map over TPSP."
    return ""


def propose_by_model(call: Call, axis: str, size: int, fastest: Callable[[Hardware], Proposal]) -> Proposal:
    """Return the proposal for a call with collectives over `size` devices of the mesh's `axis`.

    `fastest` is asked if there are transfers to hide, and a model of the devices.
    """
    if size == 1:
        return Proposal(None, f"the {axis} size is 1, so there is no transfer to hide")
    kind = kind_of(call.mesh)
    if hardware := hardware_of(kind):
        return fastest(hardware)
    if kind == "cpu":
        reason = "a CPU hides nothing, so it rehearses what a GPU would run"
        return Proposal(everywhere(PIPELINE, len(call.products)), reason)
    reason = (
        f"there is no model of {kind}. To overlap on it, save the result of te_cgemm.tune or of `te-cgemm bench`, "
        f"and set {Variable.WINNERS} to that file"
    )
    return Proposal(None, reason, f"The collective layers are left to XLA, with no overlap, because {reason}.")
