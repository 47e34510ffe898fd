"""Every row that a loader yields reaches the step once, with the values that it had then."""

import gc
import itertools
import math
import weakref

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import wait_until

import te_cgemm as te


def loader(batches, refills):
    """Each batch has its rows' numbers, which start at 1, and its own."""
    buffer, reused = np.empty((64, 2), np.int32), {}
    for step, rows in enumerate(batches):
        if not refills:
            buffer, reused = np.empty_like(buffer), {}
        buffer[: len(rows)] = np.reshape(rows, (-1, 1))
        reused.update(x=buffer[: len(rows)], step=np.int32(step))
        yield reused
    buffer[:] = -1 if refills else buffer


def read_in_phases(batches, phase, mesh, **options):
    """Leave the loop after every `phase` batches. The arrays are read only at the end, as by a step that runs late."""
    found = []
    while part := list(itertools.islice(te.shard_batches(batches, mesh, **options), phase)):
        found += part
    return found


def rows_at_the_step(mesh, batch):
    """The rows that the devices work on when they split the batch as the layers do, and each device's `step`."""
    axes = ("data", "fsdp", "expert")

    def on_device(rows, step):
        return jax.lax.all_gather(rows, axes, tiled=True), jax.lax.all_gather(step, mesh.axis_names)

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(axes), jax.P()), out_specs=jax.P(), check_vma=False)
    rows, steps = jax.jit(mapped)(batch["x"][:, 1], batch["step"])
    return np.asarray(rows).tolist(), set(np.asarray(steps).tolist())


def check_a_random_job(random):
    sizes = dict.fromkeys(("dp", "fsdp", "ep", "tpsp"), 1)
    count = jax.device_count()
    for factor in [3] if count == 3 else [2] * int(math.log2(count)):
        sizes[random.choice(list(sizes))] *= factor
    mesh, blocks = te.make_mesh(**sizes), count // sizes["tpsp"]
    per_process = jax.process_count() > 1 and random.random() < 0.7
    last = random.choice(["error", "drop", "pad"])
    size, steps = (1 if per_process else blocks) * int(random.integers(2, 4)), int(random.integers(1, 6))

    numbers, sources = itertools.count(1), []
    for _ in range(blocks if per_process else 1):
        lengths = random.integers(1, size + 1, random.integers(1, 6)) if last == "pad" else [size] * steps
        sources.append([list(itertools.islice(numbers, length)) for length in lengths])
    expected = list(range(1, next(numbers)))
    own = sources[jax.process_index() // sizes["tpsp"] if per_process else 0]
    own = [*own, [-2]] if last == "drop" else own
    is_ragged = last == "pad" and per_process  # A rank that has run out cannot start another pass.
    options = {"per_process": per_process, "last": last, "batch_size": size, "prefetch": int(random.choice([0, 1, 3]))}
    phase = None if is_ragged else int(random.integers(1, 4))
    found = read_in_phases(loader(own, refills=random.random() < 0.5), phase, mesh, **options)

    seen = []
    for step, item in enumerate(found):
        rows, own_steps = rows_at_the_step(mesh, item[0] if last == "pad" else item)
        assert own_steps == {step}
        if last == "pad":
            mask = jax.jit(lambda mask: mask, out_shardings=jax.NamedSharding(mesh, jax.P()))(item[1])
            assert np.asarray(mask).tolist() == [row != 0 for row in rows]
        seen += filter(None, rows)
    assert sorted(seen) == expected, (sizes, options)


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_in_one_process(seed):
    check_a_random_job(np.random.default_rng(seed))


@pytest.mark.parametrize("count", [pytest.param(count, marks=pytest.mark.ranks(count)) for count in (3, 4)])
@pytest.mark.slow
def test_on_several_processes(count):
    for seed in range(16):
        check_a_random_job(np.random.default_rng([count, seed]))


def numbered(lengths):
    return (np.full(length, step) for step, length in enumerate(lengths))


def test_by_default_the_loader_is_never_ahead_of_the_step():
    batches = numbered([8] * 4)
    next(te.shard_batches(batches, te.make_mesh(dp=4)))
    assert next(batches)[0] == 1


def test_an_error_that_was_read_ahead_reaches_the_next_pass():
    failed = []

    def batches():
        yield from numbered([8, 8])
        failed.append(True)
        raise OSError("the disk is gone")

    mesh, loader = te.make_mesh(dp=4), batches()
    for _ in te.shard_batches(loader, mesh, prefetch=2):
        wait_until(lambda: failed)
        break
    resumed = te.shard_batches(loader, mesh)
    assert next(resumed)[0] == 1
    with pytest.raises(OSError, match="the disk is gone"):
        next(resumed)


def test_batches_that_were_read_ahead_go_with_their_loader():
    class Loader:
        reads = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.reads += 1
            return np.zeros(8)

    mesh, batches = te.make_mesh(dp=4), Loader()
    sharded, alive = te.shard_batches(batches, mesh, prefetch=2), weakref.ref(batches)
    next(sharded)
    wait_until(lambda: alive().reads == 3)
    del sharded, batches

    def is_freed_by_a_later_call():
        list(te.shard_batches([], mesh))
        gc.collect()
        return alive() is None

    wait_until(is_freed_by_a_later_call, 5)


@pytest.mark.parametrize(
    ("lengths", "last", "cause"),
    [
        ([6, 6, 3], "drop", "6 rows, which the mesh cannot split into 4"),
        ([6], "error", "6 rows, which the mesh cannot split into 4"),
        ([8, 4, 4, 4], "drop", "4 rows, where a full one has 8, and it is not the last"),
        ([4, 8], "drop", "8 rows, where a full one has 4"),
    ],
)
def test_only_a_short_last_batch_is_dropped(lengths, last, cause):
    with pytest.raises(ValueError, match=cause):
        list(te.shard_batches(numbered(lengths), te.make_mesh(dp=4), last=last))


def test_a_batch_that_is_refused_is_not_lost():
    mesh, batches = te.make_mesh(dp=4), numbered([8, 3])
    with pytest.raises(ValueError, match='last="pad"'):
        list(te.shard_batches(batches, mesh))
    ((batch, mask),) = te.shard_batches(batches, mesh, last="pad")
    assert (batch.tolist(), mask.tolist()) == ([1, 1, 1, 0], [True, True, True, False])


def test_a_global_batch_that_ep_does_not_divide_is_split_over_dp_alone():
    (batch,) = te.shard_batches([np.arange(2)], te.make_mesh(dp=2, ep=4))
    assert (batch.tolist(), batch.sharding.spec) == ([0, 1], jax.P("data"))


@pytest.mark.parametrize(("batch", "cause"), [(None, "No leaf"), ({"id": np.full(8, 2**40)}, r"\['id'\].*fit int32")])
def test_what_would_end_the_data_early_or_change_its_values_is_refused(batch, cause):
    with pytest.raises(ValueError, match=cause):
        list(te.shard_batches([batch, np.ones(8)], te.make_mesh(dp=4)))
