"""Starting real jobs, and finding what they leave behind."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
CLI = [sys.executable, "-m", "te_cgemm"]
RANK_SCRIPT = str(SUPPORT / "rank_script.py")
SMALL_CHECK = ["check", "--collective-type", "all_gather", "--backend", "ring", "--json"]


def missing(what):
    """Optional on a user's machine, and required in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name, variable=None):
    return os.environ.get(variable or "") or shutil.which(name) or missing(name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    limit = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < limit, f"waited {seconds} s"
        time.sleep(0.05)


class Job:
    def __init__(self, command, folder, env, cwd):
        name = uuid.uuid4().hex
        self.stdout_path, self.stderr_path = folder / f"{name}.out", folder / f"{name}.err"
        with self.stdout_path.open("w") as out, self.stderr_path.open("w") as err:
            command = [str(part) for part in command]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, cwd=cwd)

    def wait(self, seconds=180):
        self.status, self.ended = self.process.wait(seconds), time.time()
        return self

    @property
    def stdout(self):
        return self.stdout_path.read_text()

    @property
    def stderr(self):
        return self.stderr_path.read_text()

    @property
    def text(self):
        return self.stdout + self.stderr


class Jobs:
    """Every process that a test starts carries its tag, so that exactly those are found and ended."""

    def __init__(self, folder):
        self.folder, self.tag, self.temp = folder, uuid.uuid4().hex, folder / "t"
        self.temp.mkdir()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = os.environ | {"TEST_TAG": self.tag, "TMPDIR": str(self.temp), "JAX_PLATFORMS": "cpu", "PATH": path}
        self.env |= {"TEST_FOLDER": str(folder), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    def start(self, *command, cwd=None, **env):
        merged = {name: value for name, value in (self.env | env).items() if value is not None}
        return Job(command, self.folder, merged, cwd or self.folder)

    def run(self, *command, **options):
        return self.start(*command, **options).wait()

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_TAG") == self.tag and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def mark(self, name):
        """The time at which `rank_script.py` reached a point."""
        wait_until((self.folder / name).exists)
        return (self.folder / name).stat().st_mtime

    def assert_nothing_left(self, seconds=5):
        wait_until(lambda: not self.alive(), seconds)
        assert not list(self.temp.glob("te_cgemm*"))

    def close(self):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
