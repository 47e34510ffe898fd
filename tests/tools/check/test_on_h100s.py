"""`te-cgemm check` must recognise each backend in a GPU's program, or it would fail a right result there."""

import jax
import pytest

import te_cgemm as te
from te_cgemm._src.core.choice import everywhere, label
from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.ops.linear.choices import covering_choices
from te_cgemm._src.ops.linear.workload import LinearWorkload
from te_cgemm._src.tools.check.evidence import backend_problems
from te_cgemm._src.tools.request import CheckRequest
from te_cgemm._src.tools.workloads import arrange, running_on

pytestmark = pytest.mark.h100

CURRENT = te.recipe.Float8CurrentScaling()


def assert_recognised(choices_for, devices, recipe):
    mesh, shapes, _ = arrange(CheckRequest(), te.h100_devices(devices))
    for kind in CheckRequest().kinds:
        case = LinearWorkload(kind, shapes, "bfloat16", mesh, for_check=True)
        for choice in choices_for(len(case.ops)):
            with jax.set_mesh(mesh), exact_float32(), te.autocast(bool(recipe), recipe), running_on(case, choice):
                text = case.step(True).lower(case.operand_types, case.cotangent.type_on(mesh)).compile().as_text()
            other = everywhere("xla" if label(choice) == "ring" else "ring", len(case.ops))
            assert not backend_problems(text, case.footprints(case.call.configure(choice, forced=True))), kind
            assert backend_problems(text, case.footprints(other)), kind


@pytest.mark.parametrize(
    ("backend", "devices", "recipe"),
    [
        ("pipeline", 2, None),
        ("pipeline", 4, CURRENT),
        ("ring", 2, CURRENT),
        ("ring-bulk", 4, None),
        ("xla", 4, CURRENT),
        ("xla-early", 2, None),
    ],
    ids=lambda each: "fp8" if each is CURRENT else str(each),
)
@pytest.mark.sample(3)
def test_the_default_cases_show_their_backend(backend, devices, recipe):
    assert_recognised(lambda products: [everywhere(backend, products)], devices, recipe)


def test_so_do_the_mixed_choices_on_eight_devices():
    assert_recognised(lambda products: covering_choices(products)[5:], 8, None)
