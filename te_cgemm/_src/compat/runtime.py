"""The state of `jax.distributed` and of JAX's device clients."""

from typing import Any

import jax

from te_cgemm._src.compat.private import private


def backends_are_initialized() -> bool:
    return bool(private("xla_bridge:backends_are_initialized")())


def coordination_client() -> Any:
    """The key-value client of `jax.distributed`, or None in a single process."""
    return private("distributed:global_state").client if jax.distributed.is_initialized() else None


def bind_cpu_collectives(host: str) -> None:
    """Make gloo listen on `host`. By itself it takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        gloo = private("lib:_jax.make_gloo_tcp_collectives")(distributed_client=coordination_client(), hostname=host)
        return private("xla_bridge:make_cpu_client")(collectives=gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        private("xla_bridge:register_backend_factory")("cpu", make_client, priority=0, fail_quietly=False)
