"""The shared suite, through TE's own partition rule, checks and token re-ordering."""

import pytest
from conformance import *  # noqa: F403
from conformance import Backend

pytestmark = [pytest.mark.te, pytest.mark.pairwise]


@pytest.fixture(scope="module")
def backend(as_ranks):
    transformer_engine = Backend("te", ("bfloat16",), takes_any_devices=False, hidden_multiple=32)
    transformer_engine.adopt = as_ranks
    return transformer_engine
