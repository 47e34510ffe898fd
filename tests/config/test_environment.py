import re

import jax
import pytest
from jobs import ROOT
from layers import AG, RS, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm import winners
from te_cgemm._src.config.environment import COMPILED_IN, Variable


def test_one_jitted_function_follows_every_change_of_backend(monkeypatch):
    mesh, layer = mesh_of(1, 4), dense_layer(AG)
    step, operands = jax.jit(layer.step), layer.placed(mesh)

    def backend():
        return re.search(r"te_cgemm\.(\w+)\.all_gather", step.lower(operands).as_text(debug_info=True))[1]

    with jax.set_mesh(mesh):
        assert backend() == "pipeline"
        with te.use_backend("xla"):
            assert backend() == "xla"
        monkeypatch.setenv("TE_CGEMM_BACKEND", "xla")
        assert backend() == "xla"
        with te.use_backend("ring"):
            assert backend() == "ring"
        monkeypatch.delenv("TE_CGEMM_BACKEND")
        assert backend() == "pipeline"


@pytest.mark.parametrize("variable", [*COMPILED_IN, Variable.JOB_ID])
def test_a_compiled_function_is_traced_again_exactly_if_the_variable_can_change_it(variable, monkeypatch, tmp_path):
    winners.save(tmp_path / "winners", [])
    value = {Variable.BACKEND: "xla", Variable.WINNERS: str(tmp_path / "winners")}.get(variable, "1")
    mesh, layer, traces = mesh_of(1, 2), dense_layer(RS), []
    step, operands = jax.jit(lambda named: traces.append(1) or layer.apply(**named)), layer.placed(mesh)
    with jax.set_mesh(mesh):
        step(operands), step(operands)
        monkeypatch.setenv(variable, value)
        step(operands), step(operands)
        monkeypatch.delenv(variable)
        step(operands)
    assert len(traces) == (1 if variable is Variable.JOB_ID else 2)


def test_the_manual_lists_every_variable():
    assert set(Variable) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/environment.md").read_text()))
