import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from te_cgemm._src.ops.linear.backends.pipeline.cuts import MOST_PIECES, Cut, distinct_cuts, recut

CUTS = st.builds(Cut, st.integers(1, MOST_PIECES), st.integers(1, 100), st.integers(1, 100))
ROWS = st.one_of(st.integers(1, 5000), st.integers(1, 300).map(lambda blocks: 32 * blocks))


@pytest.mark.parametrize(
    ("cut", "rows", "lengths"),
    [
        (Cut(4, 33, 33), 1024, [128, 384, 384, 128]),
        (Cut(2, 33, 100), 4096, [1024, 3072]),
        (Cut(2, 100, 100), 4100, [2048, 2052]),
        (Cut(4, 33, 33), 64, [32, 32]),
        (Cut(4, 33, 33), 3, [1, 1, 1]),
    ],
)
def test_lengths_worked_out_by_hand(cut, rows, lengths):
    assert cut.lengths(rows) == lengths


@given(CUTS, ROWS)
def test_every_row_is_in_one_piece_and_no_block_of_mxfp8_is_split(cut, rows):
    lengths = cut.lengths(rows)
    assert (sum(lengths), min(lengths) > 0, len(lengths) <= cut.pieces) == (rows, True, True)
    assert rows % 32 or not any(length % 32 for length in lengths)


@given(ROWS)
def test_the_cuts_to_try_differ_and_say_how_many_pieces_they_give(rows):
    cuts = distinct_cuts(rows)
    assert len({tuple(cut.lengths(rows)) for cut in cuts}) == len(cuts)
    assert all(len(cut.lengths(rows)) == cut.pieces for cut in cuts)


@settings(max_examples=10)
@given(CUTS, CUTS)
def test_cutting_again_keeps_the_rows(first, second):
    whole = np.arange(2 * 21.0).reshape(2, 21, 1)
    pieces = recut(recut([jnp.asarray(whole)], first.lengths(21)), second.lengths(21))
    assert [piece.shape[1] for piece in pieces] == second.lengths(21)
    np.testing.assert_array_equal(np.concatenate(pieces, axis=1), whole)
