"""Backends that are slow, wrong or broken, for `tune` to find out."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp

from te_cgemm._src.ops.linear import backends
from te_cgemm._src.ops.linear.backends.xla import Xla


def dawdling(x):
    """Return x after some tens of milliseconds, which is many times what the tests' steps take."""
    waste = jax.lax.fori_loop(
        0, 200, lambda _, y: jnp.sin(y), jnp.arange(20000.0) + jax.lax.stop_gradient(x.ravel()[0])
    )
    return x + (waste.sum() > 1e9).astype(x.dtype)


@dataclass(frozen=True)
class Planted(Xla):
    """Plain collectives, on a gather's input that `spoil` has had. `auto` does not take it unless it is told to."""

    modelled_passes = ()

    def gather_gemm(self, ctx, x, *rest):
        return super().gather_gemm(ctx, self.spoil(x), *rest)


@dataclass(frozen=True)
class Slow(Planted):
    name = "slow"

    def spoil(self, x):
        return dawdling(x)


@dataclass(frozen=True)
class Wrong(Planted):
    """It swaps two tokens on one device, which changes the size of no result."""

    name = "wrong"

    def spoil(self, x):
        return jnp.where(jax.lax.axis_index(jax.sharding.get_abstract_mesh().axis_names) == 1, x[:, ::-1], x)


@dataclass(frozen=True)
class Raises(Planted):
    name = "raises"

    def spoil(self, x):
        if jax.process_index() == jax.process_count() - 1:
            raise KeyError("planted")
        return x


@dataclass(frozen=True)
class Exhausts(Planted):
    name = "exhausts"

    def spoil(self, x):
        huge = jnp.arange(2.0**20)[:, None] * jnp.arange(2.0**20) + x.ravel()[0]  # It has 4 TiB.
        return x + jnp.sort(huge)[1, 1].astype(x.dtype)


@contextlib.contextmanager
def listed(*classes):
    with mock.patch.dict(backends.LISTED, {cls.name: f"planted:{cls.__name__}" for cls in classes}):
        yield
