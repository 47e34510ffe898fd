"""Small values from every rank to every rank, through JAX's coordinator and so apart from the collectives."""

import itertools
import json
from collections import defaultdict
from typing import Any

import jax

from te_cgemm._src.compat.runtime import coordination_client

_FOREVER_MS = 30 * 24 * 3600 * 1000  # Ending a stuck job is the watchdog's business.
_rounds: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)


def all_gather(topic: str, value: Any) -> list[Any]:
    """Return each rank's JSON `value`, in rank order. All ranks must call this equally often for a `topic`."""
    client = coordination_client()
    if client is None:
        return [json.loads(json.dumps(value))]
    round_number = next(_rounds[topic])
    rank = jax.process_index()
    client.key_value_set(f"te_cgemm/{topic}/{round_number}/{rank}", json.dumps(value))
    keys = [f"te_cgemm/{topic}/{round_number}/{peer}" for peer in range(jax.process_count())]
    values = [json.loads(client.blocking_key_value_get(key, _FOREVER_MS)) for key in keys]
    if round_number:  # Every rank has reached this round, so it has read the last one.
        client.key_value_delete(f"te_cgemm/{topic}/{round_number - 1}/{rank}")
    return values
