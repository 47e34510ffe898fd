"""Every use of JAX that is private or differs between versions."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax._src import dispatch, distributed, xla_bridge
from jax._src import mesh as mesh_lib
from jax._src.lib import _jax, xla_client
from jax.sharding import AbstractMesh, Mesh

JAX_VERSION: tuple[int, ...] = jax.__version_info__[:3]


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """The mesh of `jax.set_mesh` or of an enclosing `shard_map`, else that of `with mesh:`."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh
    legacy = mesh_lib.thread_resources.env.physical_mesh
    return None if legacy.empty else legacy


def concrete_mesh_of(mesh: AbstractMesh) -> Mesh | None:
    """The mesh of `jax.set_mesh`, also under jit, if that is what `mesh` stands for."""
    concrete = mesh_lib.get_concrete_mesh()
    return concrete if concrete.shape_tuple == mesh.shape_tuple and device_kind(concrete) == device_kind(mesh) else None


def lower_again_for_other_devices(primitive: Any) -> None:
    """Otherwise JAX reuses a lowering for any devices of the same number."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def lowering_target(context: Any) -> tuple[Mesh | AbstractMesh, bool]:
    """The mesh that a rule inside `shard_map` is lowered for, and whether the program could run, as it cannot on
    stand-ins."""
    module = context.module_context
    return module.axis_context.mesh, module.backend is jax.devices()[0].client


def device_kind(mesh: Mesh | AbstractMesh) -> str:
    device = (mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh).abstract_device
    return "" if device is None else str(device.device_kind)


def compute_capability(mesh: Mesh | AbstractMesh | None) -> float | None:
    """That of the NVIDIA GPUs that a call runs on or is compiled for, if it is known."""
    kind = jax.devices()[0].device_kind if mesh is None else device_kind(mesh)
    if "H100" in kind:
        return 9.0  # Also when they are stand-ins.
    device = jax.devices()[0]
    return float(device.compute_capability) if "NVIDIA" in kind and device.device_kind == kind else None


@contextlib.contextmanager
def cudnn_attention_without_cudnn() -> Iterator[dict[str, Any]]:
    """Let cuDNN's attention compile with no GPU, given the options yielded. Such a program must never run.

    JAX asks for cuDNN's version when it traces, and XLA hands cuDNN each call whose name it knows. Under another name
    the call keeps its operands, results and settings, and lacks only its workspace.
    """
    from unittest import mock

    from jax._src.cudnn import fused_attention_stablehlo as attention

    renamed = {key: name.replace("__cudnn", "stand_in") for key, name in attention._custom_name_maps.items()}
    with mock.patch.multiple(attention, check_cudnn_version=lambda: 91000, _custom_name_maps=renamed):
        yield {"xla_gpu_mock_custom_calls": True}


def varying_axes(array: Any) -> frozenset[str]:
    """The manual axes over which a value inside `shard_map` differs between devices."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def vary_over(array: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Mark `array` as differing over `axes`. Its gradient is then summed over those it was constant on."""
    missing = tuple(sorted(set(axes) - varying_axes(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def psum_scatter_is_unreliable() -> bool:
    """Between CPU processes, JAX 0.10.2 now and then returns a wrong `psum_scatter` of large chunks."""
    return JAX_VERSION < (0, 12) and jax.distributed.is_initialized() and jax.default_backend() == "cpu"


@functools.cache
def accepts_compiler_option(name: str, value: int | str) -> bool:
    """Asked of a CPU client of its own, so that it works before `initialize` and under any mesh."""
    client: Any = xla_client.make_cpu_client()
    options = _jax.CompileOptions()
    options.env_option_overrides = [(name, value)]
    try:
        client.compile_and_load("func.func @main() { return }", client.local_devices()[:1], options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def backends_are_initialized() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def coordination_client() -> Any:
    """The key-value client of `jax.distributed`, or None in a single process."""
    return distributed.global_state.client


def bind_cpu_collectives(host: str) -> None:
    """Make gloo listen on `host`. By itself it takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=coordination_client(), hostname=host)
        return xla_bridge.make_cpu_client(collectives=gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
