import pytest
from devices import eight_cpu_devices, quick_compilation  # noqa: F401
from jobs import missing

from te_cgemm._compat import JAX_VERSION


@pytest.fixture(autouse=True)
def interpreter():
    if JAX_VERSION < (0, 12, 1):
        missing("JAX 0.12.1 or later, for Pallas's GPU interpreter")
