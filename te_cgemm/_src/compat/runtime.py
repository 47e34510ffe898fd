"""The state of `jax.distributed` and of JAX's device clients."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import jax

from te_cgemm._src.compat.private import private


def backends_are_initialized() -> bool:
    return bool(private("xla_bridge:backends_are_initialized")())


def coordination_client() -> Any:
    """The key-value client of `jax.distributed`, or None in a single process."""
    return private("distributed:global_state").client if jax.distributed.is_initialized() else None


def process_id() -> int:
    """Unlike `jax.process_index`, this starts no device."""
    return int(private("distributed:global_state").process_id)


def before_shutdown(callback: Callable[[], None]) -> None:
    """Call it once, when the script shuts `jax.distributed` down, or when JAX does after the script's exit handlers."""
    state = private("distributed:global_state")

    def shutdown() -> None:
        del state.shutdown
        callback()
        state.shutdown()

    state.shutdown = shutdown


def shut_down_in_background() -> None:
    """Come to JAX's last barrier, so that the other ranks can pass it later, but do not wait there."""
    state = private("distributed:global_state")
    thread = threading.Thread(target=copy.copy(state).shutdown, daemon=True)
    state.client = state.service = state.preemption_sync_manager = None
    thread.start()
    thread.join(0.5)  # For the request to leave.


def bind_cpu_collectives(host: str) -> None:
    """Make gloo listen on `host`. By itself it takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        gloo = private("lib:_jax.make_gloo_tcp_collectives")(distributed_client=coordination_client(), hostname=host)
        return private("xla_bridge:make_cpu_client")(collectives=gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        private("xla_bridge:register_backend_factory")("cpu", make_client, priority=0, fail_quietly=False)
