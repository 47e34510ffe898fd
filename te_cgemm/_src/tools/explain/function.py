"""`explain`: the compiled schedule of a user's own step."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from te_cgemm._src.compat.compiling import cudnn_attention_without_cudnn, options_of
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.config.xla import tunings_for_plain
from te_cgemm._src.core.call import NO_COLLECTIVE
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.hardware.known import hardware_of, kind_of
from te_cgemm._src.hardware.specs import TARGETS
from te_cgemm._src.hardware.stand_ins import compiling_for, is_stand_in, memory_bytes, stand_in_devices
from te_cgemm._src.tools import hlo
from te_cgemm._src.tools.explain.explanation import Explanation
from te_cgemm._src.tools.explain.timeline import simulate

_MAKES_SYNCHRONOUS = "gpu-convert-async-collectives-to-sync"
# Our profile leaves out the instructions that take no time.
_LENIENT = {"xla_gpu_pgle_accuracy_checker": "PGLE_STRICTNESS_LEVEL_OFF"}


def explain(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    hardware: Hardware | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    tune_plain: bool = True,
    profile_guided: bool = False,
) -> Explanation:
    """Compile `fn(*args)`, with its collective layers on and off, and price both schedules. Nothing is run.

    Args:
        fn: A function, or a jitted one to keep its shardings and donations.
        args: Arrays, or for each a `jax.ShapeDtypeStruct` with a sharding.
        target: "h100" compiles for as many H100s as the mesh has devices, on a machine that needs no GPU.
        hardware: The figures to price it with. By default those of the devices, or of H100s if they are unknown.
        compiler_options: XLA's options, as for `jax.jit`.
        tune_plain: On GPUs, also compile the plain step with each set of XLA's flags that we know to help it, and
            compare with the fastest.
        profile_guided: Schedule both steps again from their modelled times, as JAX's profile-guided latency
            estimation does from measured ones, and keep the faster schedule of each.

    Raises:
        ValueError: There is a `target`, but no mesh or no CUDA plugin for JAX.
    """
    if target not in (None, *TARGETS):
        raise ValueError(
            f"target={target!r}: pass {' or '.join(map(json.dumps, TARGETS))}, or None for the devices at hand."
        )
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), ambient_mesh())
    with contextlib.ExitStack() as contexts:
        if target:
            if mesh is None:
                raise ValueError(
                    "explain(target=...) needs a mesh. Shard the arguments, or call it under jax.set_mesh."
                )
            grid = np.array(stand_in_devices(target, mesh.size)).reshape(mesh.axis_sizes)
            mesh = Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
            args = jax.tree.map(lambda leaf: _moved(leaf, mesh), args)
            contexts.enter_context(jax.set_mesh(None))
        if isinstance(mesh, Mesh) and (target or ambient_mesh() is None):
            contexts.enter_context(compiling_for(mesh))
        offline = isinstance(mesh, Mesh) and is_stand_in(mesh.devices.flat[0])
        needed = contexts.enter_context(cudnn_attention_without_cudnn()) if offline else {}
        jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn)
        kind = kind_of(mesh)
        figures, on_gpus = hardware or hardware_of(kind), "NVIDIA" in kind
        pricing = _Pricing(
            figures or Hardware(), mesh, needed | dict(compiler_options or {}), offline, profile_guided and on_gpus
        )
        with recording_decisions() as decisions:
            ours = pricing.of(_lowered(jitted, args, target), {})
        chosen = [one.to_json() for one in dict.fromkeys(decisions) if one.product.collective != NO_COLLECTIVE]
        ours = replace(ours, decisions=chosen, unknown_device="" if figures or kind == "cpu" else kind)
        if not chosen:
            return ours
        with collectives_off(True), recording_decisions():  # Layers take their names while that lasts.
            lowered = _lowered(jitted, args, target)
        tunings = tunings_for_plain("stablehlo.while" in lowered.as_text()) if tune_plain and on_gpus else []
        plain = [pricing.of(lowered, each) for each in ({}, *tunings)]
        return replace(ours, plain=min(plain, key=lambda each: each.seconds))


@dataclass(frozen=True)
class _Pricing:
    hardware: Hardware
    mesh: Any
    options: Mapping[str, Any]
    offline: bool
    profile_guided: bool

    def of(self, lowered: Any, tuning: Mapping[str, Any]) -> Explanation:
        """`tuning` gives way to the user's own options."""
        options = {**tuning, **self.options}
        found = [self._compiled(lowered, options)]
        if self.profile_guided:
            # The scheduler knows a collective by the name of its start, which one without overlap would lose.
            named = self._compiled(lowered, options | {"xla_disable_hlo_passes": _MAKES_SYNCHRONOUS})
            found.append(self._compiled(lowered, options | {"fdo_profile": _profile_of(named)} | _LENIENT))
        return replace(min(found, key=lambda each: each.seconds), added_options=tuning)

    def _compiled(self, lowered: Any, options: dict[str, Any]) -> Explanation:
        compiled, mesh = lowered.compile(options or None), self.mesh
        processes = [device.process_index for device in mesh.devices.flat] if isinstance(mesh, Mesh) else []
        module = hlo.parse(compiled.as_text().splitlines())
        shape = dict(mesh.shape) if mesh else {}
        timeline = simulate(module, self.hardware, shape, processes, options_of(lowered) | options)
        device_bytes = memory_bytes(mesh.devices.flat[0] if self.offline else None)
        return Explanation(timeline, self.hardware, memory_of(compiled), device_bytes=device_bytes)


def _profile_of(explanation: Explanation) -> bytes:
    spans = (each for each in explanation.timeline.spans if each.kind != "loop")
    return "".join(f'costs {{ name: "{each.name}" cost_us: {each.seconds * 1e6:.1f} }}\n' for each in spans).encode()


def _lowered(jitted: Any, args: Any, target: str | None) -> Any:
    try:
        return jitted.lower(*args)
    except ValueError as error:
        if target and "incompatible devices" in str(error):
            error.add_note(
                "The step holds a mesh of its own, so target= cannot move it. Build that mesh from "
                "te_cgemm.h100_devices(count), and leave target= out."
            )
        raise


def memory_of(compiled: Any) -> dict[str, int]:
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"peak_bytes": held + sizes.temp_size_in_bytes, "temporary_bytes": sizes.temp_size_in_bytes}


def _moved(leaf: Any, mesh: Any) -> Any:
    if not hasattr(leaf, "shape"):
        return leaf
    sharding = getattr(leaf, "sharding", None)
    spec = sharding.spec if isinstance(sharding, NamedSharding) else jax.P()
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))
