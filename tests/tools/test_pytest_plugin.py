import os
import sys

import pytest
from jobs import missing

pytestmark = pytest.mark.slow

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA"]
PLUGIN = ["-p", "te_cgemm.pytest_plugin"]
HEADER = """
import os, jax, pytest, te_cgemm
pytestmark = pytest.mark.ranks(2)

def total(value):
    with open(os.path.join(os.environ["TEST_FOLDER"], "pids"), "a") as pids:
        print(os.getpid(), file=pids)
    body = lambda: jax.lax.psum(value + jax.lax.axis_index("tensor_sequence"), "tensor_sequence") - 1
    return int(jax.jit(jax.shard_map(body, mesh=te_cgemm.make_mesh(), in_specs=(), out_specs=jax.P()))())

def test_first():
    assert total(1) == 2
"""
LAST = "\ndef test_last():\n    assert total(5) == 10\n"
MISHAPS = {
    "fails_late": ("total(2); assert jax.process_index() == 0, 'only here'", "only here"),
    "fails_early": ("assert jax.process_index() == 0, 'too soon'; total(2)", "too soon"),
    "skips": ("jax.process_index() == 0 or pytest.skip('not me'); total(2)", "not me"),
    "dies": ("jax.process_index() == 0 or os.kill(os.getpid(), 9); total(2)", "Rank 1 was killed by SIGKILL"),
}


def write_suite(jobs, *mishaps):
    tests = "".join(f"\ndef test_{name}():\n    {MISHAPS[name][0]}\n" for name in mishaps)
    (jobs.folder / "test_suite.py").write_text(HEADER + tests + LAST)


def under_mpirun(jobs, *arguments):
    mpirun = os.environ.get("TEST_MPICH") or missing("the path of an mpirun in TEST_MPICH")
    return jobs.run(mpirun, "-n", 2, *PYTEST, *PLUGIN, *arguments)


def test_ranks_start_once_and_unmarked_tests_run_as_usual(jobs):
    write_suite(jobs)
    (jobs.folder / "test_plain.py").write_text("import os\ndef test_plain():\n    assert 'RANK' not in os.environ")
    (jobs.folder / "test_skips.py").write_text(HEADER.replace("assert total(1) == 2", "pytest.skip('all')"))
    job = jobs.run(*PYTEST, *PLUGIN, "--junitxml=report.xml")
    assert (job.status, "3 passed, 1 skipped" in job.stdout) == (0, True), job.text
    assert len(set((jobs.folder / "pids").read_text().split())) == 2
    assert 'tests="4"' in (jobs.folder / "report.xml").read_text()
    jobs.assert_nothing_left()


def test_each_mishap_fails_its_own_test_and_the_run_goes_on(jobs):
    write_suite(jobs, *MISHAPS)
    job = jobs.run(*PYTEST, *PLUGIN)
    assert (job.status, "4 failed, 2 passed" in job.stdout) == (1, True), job.text
    assert "PASSED test_suite.py::test_last" in job.stdout
    assert all(text in job.stdout for _, text in MISHAPS.values())
    assert "Rank 1 failed:" in job.stdout
    jobs.assert_nothing_left()


def test_under_a_launcher_a_late_failure_on_another_rank_is_in_the_one_report(jobs):
    write_suite(jobs, "fails_late")
    job = under_mpirun(jobs)
    assert (job.status, job.stdout.count("1 failed, 2 passed")) == (1, 1), job.text
    assert "only here" in job.stdout


def test_under_a_launcher_an_early_skip_ends_the_job_before_collectives_can_pair_up(jobs):
    write_suite(jobs, "skips")
    job = under_mpirun(jobs)
    assert job.status != 0
    assert "Rank 1 left test_suite.py::test_skips" in job.stderr
    assert len((jobs.folder / "pids").read_text().split()) == 3  # test_first twice, test_skips once, test_last never.


@pytest.mark.parametrize("launched", [False, True], ids=["plain", "mpirun"])
def test_ranks_that_collect_different_tests(jobs, launched):
    parametrize = "\n@pytest.mark.parametrize('who', [os.getpid()])\ndef test_own(who):\n    total(1)\n"
    (jobs.folder / "test_suite.py").write_text(HEADER + parametrize)
    job = under_mpirun(jobs) if launched else jobs.run(*PYTEST, *PLUGIN)
    assert job.status != 0
    assert ("collected different tests" if launched else "did not collect") in job.text


def test_installing_changes_nothing_for_a_suite_with_the_same_flags(jobs):
    (jobs.folder / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--num-processes')")
    test = "import sys\ndef test_it():\n    assert 'te_cgemm' not in sys.modules"
    (jobs.folder / "test_other.py").write_text(test)
    assert jobs.run(*PYTEST, "--num-processes=3").status == 0
