"""What a backend's compiled program must hold, by which `check` knows that the backend has really run."""

from collections.abc import Mapping

from te_cgemm._src.core.annotations import Scope

GATHERS = "all-gathers"
SCATTERS = "reduce-scatters"
PERMUTES = "permutes"
ALL_TO_ALLS = "all-to-alls"

# The fewest of each kind of collective above, or of the instructions that name a kernel. If it names any,
# the pass holds no other collective.
Footprint = Mapping[str, int]
# Passes whose collectives are counted together, because XLA may merge them and keep either name.
Footprints = Mapping[Scope, Footprint]
