import jax
import pytest
from blocks import block, tokens_on, weights_on

import te_cgemm as te

pytestmark = [pytest.mark.ranks, pytest.mark.every_jax]


def test_an_interleaved_block_with_all_gather_and_reduce_scatter():
    with jax.set_mesh(mesh := te.make_mesh(dp=2 if jax.device_count() % 4 == 0 else 1)):
        te.check_gradients(te.interleave(block), block, tokens_on(mesh, 3), weights_on(mesh))
