"""The kernel itself, on interpreted ranks. Memory that nothing has written holds NaN."""

import numpy as np
import pytest
from fused import E4M3, E5M2, DroppedPartialSum, EarlySignal, Holding, LateSidePayload, MissingWait, Scene, WrongPeer

from te_cgemm._src.kernels.sm90.collective_gemm.interpreter import Interpreter
from te_cgemm._src.kernels.sm90.collective_gemm.interpreter_process import interpret
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Loopback, Virtual
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles

pytestmark = pytest.mark.interpreter

each_problem = pytest.mark.parametrize("gathers", [True, False], ids=["gather", "scatter"])


def error_of(scene, peers):
    operands = scene.operands()
    return scene.error(operands, interpret(scene.problem, peers, operands))


UNEVEN = {
    "gather_on_a_pair": Scene(True, 3, 1, 45, 136, 264, tiles=Tiles(64, 2, 2)),
    "gather_with_an_outer_dim": Scene(True, 4, 2, 7, 72, 24, backward=True, dtypes=("float16",) * 3),
    "gather_in_fp8": Scene(True, 2, 1, 40, 144, 48, dtypes=(E4M3, E4M3, "float32")),
    "scatter_on_a_pair": Scene(False, 2, 1, 75, 200, 136, backward=True, tiles=Tiles(64, 2, 2)),
    "scatter_with_an_outer_dim": Scene(False, 4, 2, 5, 24, 72, dtypes=("float16",) * 3),
    "scatter_in_fp8": Scene(False, 3, 1, 9, 48, 144, backward=True, dtypes=(E5M2, E4M3, "bfloat16")),
    "one_slot_for_all_subtiles": Scene(
        False, 2, 1, 250, 8, 8, dtypes=("bfloat16",) * 2 + ("float32",), tiles=Tiles(256, 4, 1)
    ),
    "tokens_longer_than_a_packet": Scene(False, 2, 1, 5, 8, 4104, backward=True),
}


@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.sample(4)
def test_shapes_that_tiles_do_not_divide_with_one_rank_held_back(name):
    scene = UNEVEN[name]
    assert error_of(scene, Virtual(scene.ranks, Holding())) < scene.limit


@each_problem
def test_the_blocks_that_find_room_finish_alone(gathers):
    scene = Scene(gathers, 2, rows=70, n=136, backward=True)
    assert error_of(scene, Virtual(2, Interpreter(resident=2, waves=2))) < scene.limit


def test_a_scatter_does_not_end_before_the_tokens_that_it_gathers_have_come():
    scene = Scene(False, 2, backward=True)
    assert error_of(scene, LateSidePayload(2, Holding(seconds=8, from_the_start=False))) < scene.limit


@pytest.mark.parametrize("held", [0, 2])
def test_partial_sums_are_added_in_float32_in_one_order_whoever_is_late(held):
    scene = Scene(False, 3, k=8, n=8)
    tokens, weights, *_ = operands = scene.operands()
    tokens[...], weights[...] = 0, np.eye(8)
    tokens[..., :2] = np.array([[2.0**30, 256], [-(2.0**30), 1], [1, 1]])[:, None, None]
    (result,) = interpret(scene.problem, Virtual(3, Holding(held=held)), operands)
    # A rank starts from its own, so only the first cancels the large terms before it adds the 1.
    # In bfloat16, 256 + 1 + 1 would be 256.
    assert result[:, 0, 0, :2].tolist() == [[1, 258], [0, 258], [0, 258]]


FAULTS = {
    "missing_wait": (MissingWait, 2, True),
    "early_signal": (EarlySignal, 2, False),
    "wrong_peer": (WrongPeer, 3, False),
    "dropped_partial_sum": (DroppedPartialSum, 2, False),
}


@each_problem
@pytest.mark.parametrize("name", FAULTS)
def test_each_planted_fault_gives_a_wrong_result(name, gathers):
    peers, ranks, from_the_start = FAULTS[name]
    target = Holding(seconds=60, from_the_start=from_the_start, must_be_awaited=False)
    assert error_of(Scene(gathers, ranks), peers(ranks, target)) > 0.5


def test_a_rank_that_ends_too_soon_is_noticed():
    with pytest.raises(AssertionError, match="without waiting"):
        error_of(Scene(False, 2), MissingWait(2, Holding(seconds=60)))


@each_problem
def test_a_peer_that_never_comes_is_an_error(gathers):
    with pytest.raises(TimeoutError, match="did not come in 2 s"):
        error_of(Scene(gathers, 2), Virtual(2, Holding(timeout=2, seconds=600)))


@each_problem
def test_on_a_loopback_link_every_peer_is_this_rank(gathers):
    scene = Scene(gathers, 3, backward=True)
    operands = scene.operands(ranks_per_launch=1)
    result, gathered = interpret(scene.problem, Loopback(3, Interpreter()), operands)
    (tokens,), (weights,) = (each.astype(np.float32) for each in operands[:2])
    product = tokens @ weights.T
    expected = np.tile(product, (1, 3, 1)) if gathers else sum(np.split(product, 3, 1))
    np.testing.assert_allclose(result[0].astype(np.float32), expected, atol=scene.limit * np.abs(expected).max())
    assert (gathered[0] == np.tile(operands.tokens[0] if gathers else operands.side_payload[0], (1, 3, 1))).all()
