import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from layers import DP, TP, assert_close

import te_cgemm as te

pytestmark = pytest.mark.ranks(4)
ROWS = np.arange(1, 61, dtype=np.int32).reshape(10, 6)


@pytest.fixture
def mesh():
    return te.make_mesh(dp=2)


def batches_of(rows, size):
    return ({"x": rows[start : start + size], "step": np.int32(start)} for start in range(0, len(rows), size))


@pytest.mark.parametrize("shape", [(8, 4), (5, 3), (1, 1)], ids=str)
def test_shards_round_trip(mesh, shape):
    whole = np.arange(1.0, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    for spec in (P(DP, TP), P(TP, DP), P(None, TP), P((TP, DP)), P()):
        sharding = NamedSharding(mesh, spec)
        parts = np.divide((8, 4), sharding.shard_shape((8, 4))).astype(int)
        (index,) = sharding.addressable_devices_indices_map(tuple(-(-np.array(shape) // parts) * parts)).values()
        array = te.from_local_shards([whole[index]], shape, sharding)
        assert array.shape == shape
        assert float(jax.jit(lambda a: jax.tree.leaves(a)[0].sum())(array)) == whole.sum()
        (shard,) = te.local_shards(te.from_local_shards(te.local_shards(array)))
        np.testing.assert_array_equal(shard.data, whole[shard.index])
        np.testing.assert_array_equal(shard.data, whole[index])


def test_a_scalar_and_wrong_shards(mesh):
    (shard,) = te.local_shards(te.from_local_shards([np.float32(3)], (), NamedSharding(mesh, P())))
    assert (float(shard.data), shard.replica_id) == (3, jax.process_index())
    for shards, message in (([], "has 0 entries"), ([np.zeros(3)], r"give \(2,\)")):
        with pytest.raises(ValueError, match=message):
            te.from_local_shards(shards, (4,), NamedSharding(mesh, P(DP)))


def test_global_batches_with_a_spec_for_each_leaf_and_a_padded_end(mesh):
    found = list(te.shard_batches(batches_of(ROWS, 4), mesh, {"x": P(DP, TP), "step": P()}, last="pad"))
    assert [int(batch["step"]) for batch, _ in found] == [0, 4, 8]
    batch, mask = found[-1]
    assert batch["x"].sharding.spec == P(DP, TP)
    assert_close(batch["x"], np.pad(ROWS[8:], [(0, 2), (0, 0)]), 0)
    assert_close(mask, [1, 1, 0, 0], 0)


def test_a_short_batch_is_never_dropped_silently(mesh):
    assert len(list(te.shard_batches(batches_of(ROWS, 4), mesh, last="drop"))) == 2
    with pytest.raises(ValueError, match="has 2 rows, where a full one has 4"):
        list(te.shard_batches(batches_of(ROWS, 4), mesh))


def test_a_batch_needs_one_number_of_rows(mesh):
    for batch, specs, cause in (
        (ROWS, P(None, TP), "No leaf .* Start an array's spec with a mesh axis"),
        ({"step": 3}, None, "No leaf .* Give it an array"),
        ((ROWS[:2], ROWS[:4]), None, r"have \[2, 4\] rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            next(te.shard_batches([batch], mesh, specs))


def test_each_process_gives_its_own_rows_and_some_run_out_first(mesh):
    def own(last):
        rows = ROWS[:6] if jax.process_index() < 2 else ROWS[6:9]
        return te.shard_batches(
            ({"x": batch["x"]} for batch in batches_of(rows, 3)), mesh, P(DP, TP), per_process=True, last=last
        )

    (first, _), (second, mask) = own("pad")
    assert_close(first["x"], ROWS[[0, 1, 2, 6, 7, 8]], 0)
    assert_close(second["x"], np.pad(ROWS[3:6], [(0, 3), (0, 0)]), 0)
    assert_close(mask, [1, 1, 1, 0, 0, 0], 0)
    with pytest.raises(ValueError, match=r"ranks \[2, 3\] ran out"):
        list(own("error"))
    with pytest.warns(UserWarning, match="dropped"):
        assert len(list(own("drop"))) == 1


def test_ranks_that_share_rows_must_give_the_same_ones(mesh):
    rank = jax.process_index()
    for batch, per_process, cause in (
        ({"x": ROWS + rank}, True, r"ranks 0 and 1 share batch\['x'\].*TPSP group"),
        ({"x": ROWS + rank // 2}, False, r"ranks 0 and 2 share batch\['x'\].*one seed"),
        ({"x": ROWS, "tokens": rank // 2}, True, r"ranks 0 and 2 share batch\['tokens'\]"),
    ):
        with pytest.raises(ValueError, match=cause):
            next(te.shard_batches([batch], mesh, per_process=per_process))


def test_an_error_in_one_ranks_iterator_reaches_every_caller(mesh):
    def batches():
        yield ROWS
        if jax.process_index() == 3:
            raise OSError("the disk is gone")
        yield ROWS

    iterator = te.shard_batches(batches(), mesh)
    assert next(iterator).shape == ROWS.shape
    with pytest.raises(OSError if jax.process_index() == 3 else RuntimeError, match="the disk is gone"):
        next(iterator)


def test_so_does_an_error_at_the_start_of_one_ranks_loader(mesh):
    with pytest.raises(TypeError if jax.process_index() == 1 else RuntimeError, match="not iterable"):
        next(te.shard_batches(None if jax.process_index() == 1 else [ROWS], mesh))
