import pytest
from conformance import *  # noqa: F403
from conformance import Backend

VARIANTS = [pytest.param(name, marks=pytest.mark.sweep) for name in ("ring-bulk", "xla-early")]


@pytest.fixture(scope="module", params=["pipeline", "ring", "xla", *VARIANTS])
def backend(request):
    return Backend(request.param)
