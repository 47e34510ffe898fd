import json

import jax
import pytest
from layers import collectives_in, mesh_of

import te_cgemm as te
from te_cgemm._src.selection.picks import everywhere
from te_cgemm._src.tools.bench.layers import on_copy_engines, winner
from te_cgemm._src.tools.layers import Layer
from te_cgemm.models.shapes import PRESETS


def candidate_on(mesh, automatic):
    layer = Layer("dense-all_gather", PRESETS["tiny"], "float32", mesh, backward=False)
    with jax.set_mesh(mesh):
        return on_copy_engines(layer, layer.operands(), everywhere(automatic, 1))


@pytest.mark.parametrize(("automatic", "timed"), [("xla", "ring"), ("ring-bulk", "ring-bulk")])
def test_the_candidate_has_a_ring_and_is_never_saved_as_the_winner(automatic, timed):
    candidate = candidate_on(mesh_of(2, 4), automatic)
    assert candidate.choice == everywhere(timed, 1)
    assert collectives_in(candidate.call.func) == {"collective-permute": 3}
    assert candidate.row["compiler_options"].items() <= te.compiler_options(copy_engines=True).items()
    assert candidate.row["compiler_options"].keys().isdisjoint(te.compiler_options())
    rows = [candidate.row | {"seconds": 1, "backends": [[timed] * 2]}, {"seconds": 2, "temporary_bytes": 0}]
    rows = [row | {"name": name} for row, name in zip(rows, ("copies", "plain"), strict=True)]
    case = {"call": json.loads(candidate.decisions[0].call), "candidates": rows}
    assert winner(case, None)["backends"] == [["xla", "xla"]]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_group_of_several_processes_is_told_how_to_get_it():
    assert "--num-devices-per-process 2" in candidate_on(te.make_mesh(tpsp=2), "ring").row["skipped"]
