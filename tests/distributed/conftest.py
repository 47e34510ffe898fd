import jax
import pytest

import te_cgemm as te


@pytest.fixture(params=["dp_x_tpsp", "tpsp"])
def mesh(request):
    """A ring of two cannot show a wrong direction, so every test also runs on one ring of all ranks."""
    count = jax.device_count()
    return te.make_mesh(dp=2 if request.param == "dp_x_tpsp" and count % 2 == 0 else 1)
