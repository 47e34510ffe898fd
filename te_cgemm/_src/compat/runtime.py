"""The state of `jax.distributed` and of JAX's device clients."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.backend import register_backend_factory

from te_cgemm._src.compat.private import PrivateName


def backends_are_initialized() -> bool:
    name = PrivateName.BACKENDS_ARE_INITIALIZED
    return name.exists() and bool(name.get()())


def coordination_client() -> Any:
    """Return the key-value client of `jax.distributed`, or None in a single process."""
    return PrivateName.DISTRIBUTED_STATE.get().client if jax.distributed.is_initialized() else None


def process_id() -> int:
    """Return this process's rank. Unlike `jax.process_index`, this starts no device."""
    return int(PrivateName.DISTRIBUTED_STATE.get().process_id)


def before_shutdown(callback: Callable[[], None]) -> None:
    """Run `callback` once, when the script shuts `jax.distributed` down, or JAX does after the exit handlers."""
    state = PrivateName.DISTRIBUTED_STATE.get()

    def shutdown() -> None:
        del state.shutdown
        callback()
        state.shutdown()

    state.shutdown = shutdown


def shut_down_in_background() -> None:
    """Come to JAX's last barrier, so that the other ranks can pass it later, but do not wait there."""
    state = PrivateName.DISTRIBUTED_STATE.get()
    thread = threading.Thread(target=copy.copy(state).shutdown, daemon=True)
    state.client = None
    state.service = None
    state.preemption_sync_manager = None
    thread.start()
    thread.join(0.5)  # This gives the request time to be sent.


def bind_cpu_collectives(host: str) -> None:
    """Make gloo listen on `host`. By itself it takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        gloo = PrivateName.GLOO.get()(distributed_client=coordination_client(), hostname=host)
        return PrivateName.CPU_CLIENT.get()(collectives=gloo)

    uses_gloo = jax.config.values["jax_cpu_collectives_implementation"] == "gloo"
    if uses_gloo and PrivateName.GLOO.exists() and PrivateName.CPU_CLIENT.exists():
        register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
