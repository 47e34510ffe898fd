"""What a choice of backends implies for a dense layer or an MLP."""

import itertools

from te_cgemm._src.core.choice import BACKWARD, FORWARD, PASSES, BackendConfig, Choice, Slot, everywhere, names_in
from te_cgemm._src.ops.linear import backends
from te_cgemm._src.ops.linear.backends.base import Backend, ModelledBackend


def backends_in(choice: Choice) -> list[type[Backend]]:
    return [backends.named(name) for name in names_in(choice)]


def modelled(config: BackendConfig) -> ModelledBackend:
    backend = backends.configured(config)
    assert isinstance(backend, ModelledBackend)
    return backend


def modelled_passes(name: str) -> tuple[str, ...]:
    backend = backends.named(name)
    return backend.modelled_passes if issubclass(backend, ModelledBackend) else ()


def needs_order(choice: Choice) -> bool:
    """Return whether the feature-sharded value must be one part, with its tokens in order.

    An MLP's activation treats all tokens alike, so it can stay in parts if all of the backends take the same kind.
    """
    kinds = {backend.cuts_into for backend in backends_in(choice)}
    return len(choice) == 1 or len(kinds) > 1 or "" in kinds


def tuning_groups(choice: Choice) -> list[tuple[Slot, ...]]:
    """Return the slots that share their settings. Parts flow through an MLP only if both products cut alike."""
    products = range(len(choice))
    backward = [((product, BACKWARD),) for product in products]
    if needs_order(choice):
        return [*(((product, FORWARD),) for product in products), *backward]
    return [tuple((product, FORWARD) for product in products), *backward]


def modelled_pairs() -> list[tuple[BackendConfig, BackendConfig]]:
    """Return the forward and backward backends that `auto` weighs. It does not mix two ways to cut one GEMM."""
    forward, backward = (
        [BackendConfig(name) for name in backends.LISTED if direction in modelled_passes(name)] for direction in PASSES
    )
    pairs = itertools.product(forward, backward)
    return [pair for pair in pairs if len({backend.cuts_into for backend in backends_in((pair,))} - {""}) < 2]


def covering_choices(products: int) -> list[Choice]:
    """Return each modelled backend alone, and choices that give each product every pair that `auto` may take."""
    alone = [everywhere(name, products) for name in backends.LISTED if modelled_passes(name)]
    # A backend that extends another has its forward pass, so that pair is covered by it alone.
    pairs = [
        (forward, backward)
        for forward, backward in modelled_pairs()
        if not issubclass(backends.named(backward.name), backends.named(forward.name))
    ]
    mixed = [tuple(pairs[(first + i) % len(pairs)] for i in range(products)) for first in range(len(pairs))]
    return [*alone, *mixed]
