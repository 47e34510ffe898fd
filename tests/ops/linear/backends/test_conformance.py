import pytest
from conformance import *  # noqa: F403
from conformance import Backend

pytestmark = pytest.mark.pairwise
DEFAULT = pytest.param("pipeline", marks=pytest.mark.every_jax)
VARIANTS = [pytest.param(name, marks=pytest.mark.sweep) for name in ("ring-bulk", "xla-early")]


@pytest.fixture(scope="module", params=[DEFAULT, "ring", "xla", *VARIANTS])
def backend(request):
    return Backend(request.param)
