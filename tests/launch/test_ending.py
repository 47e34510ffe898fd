"""What a script can rely on when its job ends, as it could with JAX alone."""

import signal
import sys
import time

import psutil
import pytest
from jobs import free_port
from scenes import SUMS_AGAIN, Scene

slow = pytest.mark.slow

OWN_JOIN = """
address = os.environ["MASTER_ADDR"] + ":" + os.environ["MASTER_PORT"]
jax.distributed.initialize(address, 2, int(os.environ["RANK"]), cluster_detection_method="deactivate",
                           coordinator_bind_address=address)
"""


@slow
def test_ctrl_c_reaches_the_ranks_as_itself_and_the_slower_finally_finishes(jobs):
    script = """te.initialize()
try: ready(); time.sleep(100)
finally: time.sleep(4 * (rank == 0)); mark(sys.exc_info()[0].__name__)"""
    scene = Scene(jobs, "job", script)
    scene.ranks()
    scene.job.process.send_signal(signal.SIGINT)
    assert (scene.job.wait().status, scene.marked("KeyboardInterrupt")) == (130, [0, 1]), scene.job.text
    jobs.assert_nothing_left()


@pytest.mark.parametrize(("grace", "saved"), [(30, [0, 1]), pytest.param(1, [1], marks=slow)])
@pytest.mark.slow
def test_a_notice_passes_through_and_after_sigterm_a_rank_has_the_grace_period(jobs, grace, saved):
    script = """def save(*_):
    time.sleep(3 * (rank == 0)); mark("saved"); sys.exit(1)
signal.signal(signal.SIGTERM, save); signal.signal(signal.SIGUSR1, lambda *_: mark("noticed"))
te.initialize(); ready(); time.sleep(100)"""
    scene = Scene(jobs, "job", script, "--grace-period", grace)
    watchdogs = [child for rank in scene.ranks() for child in rank.children()]
    for number in (signal.SIGUSR1, signal.SIGTERM):
        for process in (scene.job.process, *watchdogs):  # Slurm signals every process of a step.
            process.send_signal(number)
        time.sleep(0.5)
    assert (scene.job.wait().status, scene.marked("noticed"), scene.marked("saved")) == (143, [0, 1], saved)
    assert scene.seconds_since_ready() < 10
    jobs.assert_nothing_left()


@slow
def test_orbax_saves_on_preemption(jobs):
    script = """te.initialize()
import orbax.checkpoint as ocp
x = jax.jit(lambda: jax.numpy.ones(8), out_shardings=jax.NamedSharding(te.make_mesh(), jax.P()))()
with ocp.CheckpointManager(os.path.abspath("saved"), options=ocp.CheckpointManagerOptions(10**6)) as manager:
    ready()
    for step in range(1, 400):
        collective("step"); time.sleep(0.05)
        manager.save(step, args=ocp.args.StandardSave({"x": x}))
        if manager.reached_preemption(step):
            mark(f"preempted-{step}-"); break"""
    scene = Scene(jobs, "job", script)
    scene.ranks()
    time.sleep(2)
    scene.job.process.terminate()
    assert scene.job.wait().status == 143
    (step,) = {path.name.split("-")[1] for path in scene.folder.glob("preempted-*")}
    assert (scene.folder / "saved" / step).is_dir()


FAILURES = {
    "own_hook": "sys.excepthook = lambda *_: mark('cleaned')\nif rank: raise ValueError('boom')",
    "exit_handler": "if rank: atexit.register(mark, 'cleaned'); raise ValueError('boom')",
    "own_shutdown": """try:
    if rank: raise ValueError('boom')
    time.sleep(100)
finally: mark('cleaned'); jax.distributed.shutdown()""",
    "exit_in_a_with": """if rank:
    with open('cleaned1', 'w'): sys.exit('boom')""",
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "own_hook")) for name in FAILURES])
def test_a_failing_rank_runs_its_own_code_and_still_ends_the_job(jobs, name):
    scene = Scene(jobs, "job", f"te.initialize(); ready()\n{FAILURES[name]}\ntime.sleep(100)")
    assert (scene.job.wait().status, scene.marked("cleaned")) == (1, [1]), scene.job.text
    assert "te-cgemm: Rank 1 " in scene.job.stderr
    assert scene.seconds_since_ready() < 5
    jobs.assert_nothing_left()


@slow
def test_a_thread_that_never_ends_holds_a_failed_job_no_longer_than_the_grace_period(jobs):
    script = "te.initialize(); ready(); threading.Thread(target=time.sleep, args=[100]).start(); assert rank == 0"
    scene = Scene(jobs, "job", script, "--grace-period", 2)
    assert (scene.job.wait().status, scene.seconds_since_ready() < 7) == (1, True), scene.job.text


@slow
def test_when_a_peer_fails_a_handler_for_sigterm_gets_to_save(jobs):
    script = """te.initialize()
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(3), mark("saved"), sys.exit(0)))
ready(); assert rank == 1; time.sleep(100)"""
    scene = Scene(jobs, "job", script)
    assert (scene.job.wait().status, scene.marked("saved")) == (1, [1]), scene.job.text
    assert scene.seconds_since_ready() < 10


@slow
@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize("how", ["sys.exit(0)", "raise SystemExit(0)", "jax.distributed.shutdown()"])
@pytest.mark.sample(3)
def test_a_rank_that_is_done_early_does_not_end_the_other(jobs, how, early):
    scene = Scene(
        jobs, "job", f"te.initialize(); ready()\nif rank == {early}: {how}\nelse: time.sleep(5); mark('done')"
    )
    assert (scene.job.wait().status, scene.marked("done"), scene.job.stderr) == (0, [1 - early], "")
    jobs.assert_nothing_left()


@slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failure_ends_a_job_that_the_script_joined_by_itself(jobs, culprit):
    scene = Scene(jobs, "job", f"{OWN_JOIN}te.initialize(); ready(); assert rank != {culprit}; time.sleep(100)")
    assert scene.job.wait().status == 1, scene.job.text
    assert f"te-cgemm: Rank {culprit} raised AssertionError" in scene.job.stderr
    assert scene.seconds_since_ready() < 8


@slow
def test_ranks_outlive_the_shell_that_started_them(jobs):
    loop = 'for rank in 0 1; do RANK=$rank nohup "$0" "$1" & done; until [ -e "$2" ]; do sleep 0.1; done'
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}

    def start(path):
        return jobs.start("bash", "-c", loop, sys.executable, path, path.with_name("logout"), **env)

    scene = Scene(jobs, "job", f"{SUMS_AGAIN}; mark('done')", start=start)
    ranks = scene.ranks()
    scene.touch("logout"), scene.job.wait(), time.sleep(2), scene.touch("go")
    psutil.wait_procs(ranks, 20)
    assert scene.marked("done") == [0, 1], scene.job.text
