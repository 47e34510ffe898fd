import pytest
from conformance import *  # noqa: F403
from conformance import Backend


@pytest.fixture(scope="module", params=["ring", "ring-bulk", "xla", pytest.param("xla-early", marks=pytest.mark.sweep)])
def backend(request):
    return Backend(request.param)
