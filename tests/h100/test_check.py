"""`te-cgemm check` must recognise each backend in a GPU's program, or it would fail a right result there."""

import jax
import pytest

import te_cgemm as te
from te_cgemm.checking.cases import make_cases
from te_cgemm.checking.evidence import backend_problems
from te_cgemm.checking.settings import Settings
from te_cgemm.selection.choice import forcing
from te_cgemm.selection.model import covering_choices
from te_cgemm.selection.picks import everywhere, label

CURRENT = te.recipe.Float8CurrentScaling()


def assert_recognised(choices_for, devices, recipe):
    sizes = Settings().sizes(devices, "gpu")
    mesh = te.make_mesh(sizes.dp, sizes.tpsp, devices=te.h100_devices(devices))

    def typed(field):
        return jax.ShapeDtypeStruct(field.shape, field.dtype, sharding=jax.NamedSharding(mesh, jax.P(*field.spec)))

    for case in make_cases(Settings(), sizes):

        def step(operands, cotangent, case=case):
            y, pull_back = jax.vjp(lambda named: case.apply(named, True), operands)
            return y, pull_back(cotangent)

        for choice in choices_for(len(case.ops)):
            with (
                jax.set_mesh(mesh),
                jax.default_matmul_precision("highest"),
                forcing(choice),
                te.autocast(bool(recipe), recipe),
            ):
                operands = {name: typed(field) for name, field in case.operands.items()}
                text = jax.jit(step).lower(operands, typed(case.cotangent)).compile().as_text()
            other = everywhere("xla" if label(choice) == "ring" else "ring", len(case.ops))
            assert not backend_problems(text, choice, case.ops, mesh), case.name
            assert backend_problems(text, other, case.ops, mesh), case.name


@pytest.mark.parametrize("backend", ["ring", "ring-bulk", "xla"])
@pytest.mark.parametrize(("devices", "recipe"), [(2, None), (8, None), (4, CURRENT)], ids=str)
def test_the_default_cases_show_their_backend(backend, devices, recipe):
    assert_recognised(lambda products: [everywhere(backend, products)], devices, recipe)


def test_so_do_the_mixed_choices():
    assert_recognised(lambda products: covering_choices(products)[3:], 8, None)
