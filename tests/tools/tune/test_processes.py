"""`tune` on real processes."""

import json
import textwrap

import jax
import numpy as np
import planted
import pytest
from flax_block import arguments_of, mlp, step_of
from jobs import CLI, ROOT, SUPPORT

import te_cgemm as te
from te_cgemm._src.hardware.exchange import all_gather


@pytest.mark.every_jax
@pytest.mark.ranks(2)
def test_slow_wrong_and_broken_candidates_are_rows_and_all_ranks_agree():
    mesh = te.make_mesh(tpsp=2)
    kinds = planted.Slow, planted.Wrong, planted.Raises, planted.Exhausts
    args = arguments_of(mlp(), mesh)
    before = [np.array(leaf.addressable_data(0)) for leaf in jax.tree.leaves(args)]
    options = {
        "baseline": step_of(mlp(None, None), slowly=True),
        "backends": [kind.name for kind in kinds],
        "rounds": 5,
    }
    with jax.set_mesh(mesh), planted.listed(*kinds), pytest.warns(UserWarning, match="wrong result.*of wrong differs"):
        result = te.tune(step_of(mlp()), *args, **options)
    report = result.to_json()
    rows = {row["name"]: row for row in report["layers"][0]["candidates"]}
    assert rows["slow"]["speedup"] < 0.5
    assert ("seconds" in rows["wrong"], bool(rows["wrong"]["wrong"]), report["ok"]) == (False, True, False)
    assert rows["raises"]["skipped"] == "is left out on rank 1: KeyError: 'planted'"
    assert "RESOURCE_EXHAUSTED" in rows["exhausts"]["skipped"]
    assert report["layers"][0]["choice"] in ("off", "pipeline")
    assert "wrong" not in report["layers"][1]["choice"]  # There it was right, but it cannot be trusted.
    assert result.speedup > 1.5
    assert str(result).startswith("WRONG, and not used.")
    assert all_gather("test", report) == [json.loads(json.dumps(report))] * 2
    for leaf, old in zip(jax.tree.leaves(args), before, strict=True):
        np.testing.assert_array_equal(leaf.addressable_data(0), old)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_ranks_whose_steps_differ_are_all_told():
    mesh = te.make_mesh(tpsp=2)
    model = mlp() if jax.process_index() else mlp(scatter=None)
    with jax.set_mesh(mesh), pytest.raises(te.errors.UsageError, match="same step and sizes"):
        te.tune(step_of(model), *arguments_of(model, mesh))


SCRIPT = """
    import hashlib, json, sys, warnings
    import jax, te_cgemm as te
    te.initialize()
    from flax_block import arguments_of, block, step_of
    from planted import dawdling
    from te_cgemm._src.ops.linear.backends.pipeline.backend import Pipeline

    usual = Pipeline.gemm_scatter  # It is what `auto` takes on a CPU, so the answer must be another.
    Pipeline.gemm_scatter = lambda self, ctx, x, *rest: usual(self, ctx, tuple(map(dawdling, x)), *rest)
    mesh = te.make_mesh(tpsp=2)
    args, step = arguments_of(block(), mesh), step_of(block())

    def show(**more):
        program = hashlib.sha256(step.lower(*args).as_text().encode()).hexdigest()
        layers = [(layer["forward"], layer["reason"]) for layer in te.explain(step, *args).decisions]
        print(json.dumps({"program": program, "layers": layers, "loss": float(step(*args)[1]), **more}))

    with jax.set_mesh(mesh):
        if sys.argv[1] == "tune":
            baseline = step_of(block(None, None), slowly=True)
            result = te.tune(step, *args, baseline=baseline, backends=["xla", "ring"], rounds=5)
            result.save("winners.json")
            with result:
                show(tuned=result.to_json())
        else:
            warnings.simplefilter("error", UserWarning)
            show()
"""


@pytest.mark.slow
def test_flaxs_own_attention_is_tuned_saved_and_followed_in_a_new_job(jobs):
    (jobs.folder / "train.py").write_text(textwrap.dedent(SCRIPT))

    def run(mode, **env):
        job = jobs.run(*CLI, "run", "-n", 2, "train.py", mode, PYTHONPATH=f"{SUPPORT}:{ROOT}", **env)
        assert job.status == 0, job.text
        lines = [line.partition("] ")[2] for line in job.stdout.splitlines() if '"program"' in line]
        assert lines == [lines[0]] * 2
        return json.loads(lines[0]), job.text

    first, said = run("tune")
    tuned = first.pop("tuned")
    assert "timing layer 4 of 4" in said
    assert [len(layer["modules"]) for layer in tuned["layers"]] == [3, 1, 1, 1]  # Q, K and V are one call.
    assert tuned["compilations"] <= 4
    assert run("follow", TE_CGEMM_WINNERS="winners.json")[0] == first
    assert {reason for _, reason in first["layers"]} == {"the winner of a saved benchmark"}
