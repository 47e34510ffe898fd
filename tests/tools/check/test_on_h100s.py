"""`te-cgemm check` must recognise each backend in a GPU's program, or it would fail a right result there."""

import jax
import pytest

import te_cgemm as te
from te_cgemm._src.config import contexts
from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.selection.choice import recording_decisions
from te_cgemm._src.selection.fastest import covering_choices
from te_cgemm._src.selection.picks import everywhere, label
from te_cgemm._src.tools.check.evidence import backend_problems
from te_cgemm._src.tools.layers import Layer, arrange
from te_cgemm._src.tools.request import CheckRequest

pytestmark = pytest.mark.h100

CURRENT = te.recipe.Float8CurrentScaling()


def assert_recognised(choices_for, devices, recipe):
    mesh, shapes, _ = arrange(CheckRequest(), te.h100_devices(devices))
    for kind in CheckRequest().kinds:
        case = Layer(kind, shapes, "bfloat16", mesh, for_check=True)
        for choice in choices_for(len(case.ops)):
            with (
                jax.set_mesh(mesh),
                exact_float32(),
                contexts.backend(choice),
                te.autocast(bool(recipe), recipe),
                recording_decisions() as decisions,
            ):
                text = case.step(True).lower(case.operand_types, case.cotangent.type_on(mesh)).compile().as_text()
            other = everywhere("xla" if label(choice) == "ring" else "ring", len(case.ops))
            assert not backend_problems(text, tuple(each.picks for each in decisions), case.ops, mesh), kind
            assert backend_problems(text, other, case.ops, mesh), kind


@pytest.mark.parametrize("backend", ["pipeline", "ring", "ring-bulk", "xla", "xla-early"])
@pytest.mark.parametrize(("devices", "recipe"), [(2, None), (8, None), (4, CURRENT)], ids=str)
def test_the_default_cases_show_their_backend(backend, devices, recipe):
    assert_recognised(lambda products: [everywhere(backend, products)], devices, recipe)


def test_so_do_the_mixed_choices():
    assert_recognised(lambda products: covering_choices(products)[5:], 8, None)
