"""`explain`: the compiled schedule of a user's own step."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from te_cgemm._src.compat.compiling import cudnn_attention_without_cudnn
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.selection.choice import recording_decisions
from te_cgemm._src.tools import hlo
from te_cgemm._src.tools.explain.explanation import Explanation
from te_cgemm._src.tools.explain.target import compiling_for, h100_devices, is_stand_in, memory_bytes
from te_cgemm._src.tools.explain.timeline import simulate


def explain(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    hardware: Hardware | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Explanation:
    """Compile `fn(*args)`, with its collective layers on and off, and price both schedules. Nothing is run.

    Args:
        fn: A function, or a jitted one to keep its shardings and donations.
        args: Arrays, or for each a `jax.ShapeDtypeStruct` with a sharding.
        target: "h100" compiles for as many H100s as the mesh has devices, on a machine that needs no GPU.
        hardware: The figures to price it with.
        compiler_options: XLA's options, as for `jax.jit`.

    Raises:
        ValueError: There is a `target`, but no mesh or no CUDA plugin for JAX.
    """
    if target not in (None, "h100"):
        raise ValueError(f'target={target!r}: pass "h100", or None for the devices at hand.')
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), ambient_mesh())
    with contextlib.ExitStack() as contexts:
        if target:
            if mesh is None:
                raise ValueError(
                    "explain(target=...) needs a mesh. Shard the arguments, or call it under jax.set_mesh."
                )
            grid = np.array(h100_devices(mesh.size)).reshape(mesh.axis_sizes)
            mesh = Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
            args = jax.tree.map(lambda leaf: _moved(leaf, mesh), args)
            contexts.enter_context(jax.set_mesh(None))
        if isinstance(mesh, Mesh) and (target or ambient_mesh() is None):
            contexts.enter_context(compiling_for(mesh))
        offline = isinstance(mesh, Mesh) and is_stand_in(mesh.devices.flat[0])
        options = contexts.enter_context(cudnn_attention_without_cudnn()) if offline else {}
        jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn)

        def priced() -> Explanation:
            with recording_decisions() as decisions:
                compiled = _lowered(jitted, args, target).compile({**options, **(compiler_options or {})} or None)
            figures, chosen = hardware or Hardware(), [each.to_json() for each in dict.fromkeys(decisions)]
            timeline = simulate(hlo.parse(compiled.as_text().splitlines()), figures, dict(mesh.shape) if mesh else {})
            return Explanation(timeline, figures, memory_of(compiled), chosen, memory_bytes(offline))

        ours = priced()
        with collectives_off(True):
            return replace(ours, plain=priced()) if ours.decisions else ours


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
