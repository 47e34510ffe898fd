"""benchmarks/measure.py, as far as a CPU can run it."""

import json
import runpy
import sys

import pytest
from jobs import ROOT

SCRIPT = ROOT / "benchmarks/measure.py"


def rows_in(jobs):
    return json.loads((jobs.folder / "te-cgemm-report.json").read_text())["rows"]


@pytest.mark.slow
def test_a_rehearsal_runs_every_row_that_a_cpu_can_and_judges_no_target(jobs):
    job = jobs.start(sys.executable, SCRIPT, "--rehearse").wait(600)
    assert job.status == 0, job.text
    rows = rows_in(jobs)
    counts = {name: len(row["figures"]) for name, row in rows.items() if row["outcome"] == "rehearsed"}
    assert counts == {"gpu_tests": 2, "fp8_mlp": 2, "training_step": 2, "loss": 2, "grouped_gemm": 4}
    assert {row["outcome"] for name, row in rows.items() if name not in counts} == {"not run"}
    assert {each["met"] for row in rows.values() for each in row["figures"]} == {None}


@pytest.mark.slow
def test_a_program_that_does_not_end_fails_its_row_and_earlier_rows_are_kept(jobs):
    assert jobs.run(sys.executable, SCRIPT, "--rehearse", "--only", "real_overlap").status == 0
    job = jobs.run(sys.executable, SCRIPT, "--rehearse", "--only", "fp8_mlp", "--timeout", 1)
    assert (job.status, "did not end in 1 s" in job.stdout) == (1, True), job.text
    assert [row["outcome"] for row in rows_in(jobs).values()] == ["not run", "failed"]
    jobs.assert_nothing_left()
    (jobs.folder / "notes").write_text("[1]")
    job = jobs.run(sys.executable, SCRIPT, "--rehearse", "--report", "notes")
    assert (job.status, (jobs.folder / "notes").read_text()) == (2, "[1]")


def test_a_missed_target_makes_its_row_short():
    script = runpy.run_path(str(SCRIPT))
    figure, machine = script["Figure"], script["Machine"](1, True, False)
    for figures, outcome in [
        ([figure("", 1.2, most=1.25), figure("", 1.5, least=1.4), figure("", 3)], "done"),
        ([figure("", 1.3, most=1.25)], "short"),
        ([figure("", 1.3, least=1.4)], "short"),
    ]:
        assert script["measured"](lambda _, figures=figures: figures, machine, 1)["outcome"] == outcome
