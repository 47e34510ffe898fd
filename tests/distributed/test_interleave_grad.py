import jax
import pytest
from blocks import block, tokens_on, weights_on

import te_cgemm as te

pytestmark = pytest.mark.ranks


def test_an_interleaved_block_with_all_gather_and_reduce_scatter(mesh):
    with jax.set_mesh(mesh):
        te.check_gradients(te.interleave(block), block, tokens_on(mesh, 3), weights_on(mesh))
