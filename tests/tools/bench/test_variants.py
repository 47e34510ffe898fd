import jax
import pytest
from layers import collectives_in, mesh_of

import te_cgemm as te
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.core.workload.shapes import PRESETS
from te_cgemm._src.ops.linear.variants import ring_variants
from te_cgemm._src.ops.linear.workload import LinearWorkload
from te_cgemm._src.tools.tune.candidates import Builder
from te_cgemm._src.tools.tune.layers import winner

CONNECTED, COPIES, SYMMETRIC = "ring with connected components", "ring on copy engines", "ring on symmetric memory"


def candidate_on(mesh, name, automatic="ring"):
    layer = LinearWorkload("dense-all_gather", PRESETS["tiny"], "float32", mesh, backward=False)
    (variant,) = (variant for variant in ring_variants(mesh, everywhere(automatic, 1), False) if variant.name == name)
    with jax.set_mesh(mesh):
        return Builder(layer).variant(variant)


@pytest.mark.parametrize(
    ("name", "mode", "automatic", "timed"),
    [
        (CONNECTED, None, "pipeline", "ring"),
        (COPIES, "COLLECTIVES_PEER_MEMORY", "ring-bulk", "ring-bulk"),
        (SYMMETRIC, "COLLECTIVES_SYMMETRIC_MEMORY", "xla", "ring"),
    ],
)
def test_the_candidate_has_a_ring_and_is_never_saved_as_the_winner(name, mode, automatic, timed):
    candidate = candidate_on(mesh_of(2, 4), name, automatic)
    options = candidate.row["compiler_options"]
    assert candidate.choice == everywhere(timed, 1)
    assert collectives_in(candidate.run.func) == {"collective-permute": 3}
    assert options["xla_gpu_collective_permute_connected_components"]
    assert options.get("xla_gpu_collective_permute_mode") == mode
    rows = [candidate.row | {"seconds": 1, "backends": [[timed] * 2]}, {"seconds": 2, "temporary_bytes": 0}]
    rows = [row | {"name": name} for row, name in zip(rows, (name, "plain"), strict=True)]
    case = {"call": {"products": [{}]}, "candidates": rows}
    assert (winner(case)[0], winner(case, variant=name)[0]) == (everywhere("off", 1), everywhere(timed, 1))


def test_one_group_is_connected_anyway():
    assert [variant.name for variant in ring_variants(mesh_of(1, 4), everywhere("ring", 1), False)] == [
        COPIES,
        SYMMETRIC,
    ]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_group_of_several_processes_is_told_how_to_get_them():
    mesh = te.make_mesh(tpsp=2)
    assert "--num-devices-per-process 2" in candidate_on(mesh, COPIES).row["skipped"]
    assert "--symmetric-memory" in candidate_on(mesh, SYMMETRIC).row["skipped"]
    assert not list(ring_variants(mesh, everywhere("ring", 1), True))[-1].obstacle
