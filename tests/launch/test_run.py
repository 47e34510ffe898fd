import json
import os
import signal
import subprocess
import time

import psutil
import pytest
from jobs import CLI, RANK_SCRIPT

RUN = [*CLI, "run", "-n", 2]


def test_arguments_and_output_pass_through(jobs):
    (jobs.folder / "echo.py").write_text(
        "import json, os, sys\nprint(json.dumps([os.environ['RANK'], *sys.argv[1:]]), end='')"
    )
    arguments = ["-n", "5", "--help", "a b", "$(id)", "*", "", "--", "é"]
    job = jobs.run(*CLI, "run", "--nproc_per_node=2", "--log-dir", "logs", "-m", "echo", *arguments)
    assert job.status == 0
    assert sorted(job.stdout.splitlines()) == [
        f"[rank {rank}] {json.dumps([str(rank), *arguments])}" for rank in (0, 1)
    ]
    assert json.loads((jobs.folder / "logs/rank-1.log").read_text()) == ["1", *arguments]


def test_ranks_join_and_may_each_have_several_devices(jobs):
    job = jobs.run(*RUN, "--num-devices-per-process", 2, RANK_SCRIPT)
    assert job.status == 0, job.text
    assert sorted(job.stdout.splitlines()) == [f'[rank {rank}] {{"rank": {rank}, "total": 10.0}}' for rank in (0, 1)]
    jobs.assert_nothing_left()


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raise after 1", 1, "Rank 1 raised RuntimeError: the data is damaged"),
        ("raise before 1", 1, "Rank 1 exited with status 1"),
        ("exit after 0", 7, "Rank 0 exited with status 7"),
        ("raise_exit after 1", 7, "Rank 1 exited with status 7"),
        ("exit_zero before 1", 3, "Rank 1 exited without joining"),
        ("kill after 0", 137, "Rank 0 was killed by SIGKILL"),
        ("kill after 1", 137, "Rank 1 was killed by SIGKILL"),
    ],
    ids=lambda value: value.replace(" ", "-") if isinstance(value, str) and value.islower() else "",
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_a_failing_rank_ends_the_job_with_its_error(jobs, fault, status, message):
    job = jobs.run(*RUN, RANK_SCRIPT, *fault.split())
    assert job.status == status, job.text
    assert job.stderr.count("te-cgemm: ") == 1
    assert f"te-cgemm: {message}" in job.stderr
    assert job.ended - jobs.mark("fault") < 5
    jobs.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_launcher_ends_the_ranks_and_their_children(jobs, number):
    job = jobs.start(*RUN, "--grace-period", 1, RANK_SCRIPT, "sleep")
    jobs.mark("fault")
    time.sleep(0.5)
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in jobs.alive()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    assert [path.stat().st_mode & 0o077 for path in jobs.temp.glob("te_cgemm*")] == [0]
    job.process.send_signal(number)
    jobs.assert_nothing_left(seconds=5)
    assert job.wait().status == (-number if number == signal.SIGKILL else 128 + number)


def test_a_line_as_long_as_a_large_report_stays_whole(jobs):
    (jobs.folder / "long.py").write_text("print('x' * 500_000)")
    assert jobs.run(*CLI, "run", "-n", 1, "long.py").stdout.removeprefix("[rank 0] ") == "x" * 500_000 + "\n"


def test_gloos_banners_are_left_out_when_two_threads_mix_them(jobs):
    ending = " peer ranks. Expected number of connected peer ranks is : "
    mixed = f"[Gloo] Rank 1[Gloo] Rank  is connected to 03 is connected to {ending}3{ending}33\n\n"
    (jobs.folder / "mixed.py").write_text(f"print({mixed!r} + '7'); print()")
    assert jobs.run(*CLI, "run", "-n", 1, "mixed.py").stdout == "[rank 0] 7\n[rank 0] \n"


def test_a_full_log_disk_costs_one_warning_and_no_output(jobs):
    (jobs.folder / "talk.py").write_text("for i in range(5000): print(i)")
    (jobs.folder / "rank-0.log").symlink_to("/dev/full")
    job = jobs.run(*RUN, "--log-dir", ".", "talk.py")
    assert (job.status, job.stdout.count("\n")) == (0, 10_000)
    assert job.stderr == "te-cgemm: WARNING: rank-0.log ends here: No space left on device. The job goes on.\n"


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non_blocking"])
def test_a_reader_that_comes_after_the_ranks_have_ended_gets_every_line(jobs, blocking):
    (jobs.folder / "talk.py").write_text("import os\nos.write(1, b'line\\n' * 9000); open(os.environ['RANK'], 'w')")
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    launcher = subprocess.Popen([*map(str, RUN), "talk.py"], stdout=writing, cwd=jobs.folder, env=jobs.env)
    os.close(writing)
    jobs.mark("0"), jobs.mark("1"), time.sleep(2)
    with open(reading, "rb") as stream:
        assert (stream.read().count(b"] line\n"), launcher.wait()) == (18_000, 0)


def test_a_debugger_on_one_rank_shows_its_prompt_and_reads_the_terminal(jobs):
    (jobs.folder / "debug.py").write_text("import os\nif os.environ['RANK'] == '1': breakpoint()\npass")
    keyboard, terminal = os.openpty()
    command, options = [*map(str, RUN), "debug.py"], {"cwd": jobs.folder, "env": jobs.env, "text": True}
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, **options) as launcher:
        assert "[rank 1] (Pdb) \n" in launcher.stdout
        os.write(keyboard, b"p 6 * 7\nc\n")
        assert ("42" in launcher.stdout.read(), launcher.wait()) == (True, 0)
