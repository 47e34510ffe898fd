"""A short script on two ranks, in a folder of its own, where it leaves marks as files."""

import psutil
from jobs import CLI, wait_until

PRELUDE = """
import atexit, os, pathlib, signal, sys, threading, time, jax, te_cgemm as te
from jax.experimental.multihost_utils import sync_global_devices as collective
def mark(name):
    pathlib.Path(f"{name}{rank}").touch()
def ready():
    global rank
    rank = jax.process_index()
    collective("ready")
    pathlib.Path(f"pid{rank}").write_text(str(os.getpid()))
    mark("ready")
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)
"""
SUMS_AGAIN = "te.initialize(); ready(); wait_for('go'); collective('again')"


class Scene:
    def __init__(self, jobs, name, script, *flags, start=None, **env):
        """`start` takes the script's path, and starts the job with another launcher than ours."""
        self.folder = jobs.folder / name
        self.folder.mkdir()
        (path := self.folder / "job.py").write_text(f"import os; os.chdir({str(self.folder)!r})" + PRELUDE + script)
        self.job = start(path) if start else jobs.start(*CLI, "run", "-n", 2, *flags, path, **env)

    def ranks(self):
        wait_until(lambda: self.marked("ready") == [0, 1] or self.job.process.poll() is not None)
        assert self.marked("ready") == [0, 1], self.job.text
        return [psutil.Process(int((self.folder / f"pid{rank}").read_text())) for rank in (0, 1)]

    def marked(self, name):
        return [rank for rank in (0, 1) if (self.folder / f"{name}{rank}").exists()]

    def touch(self, name):
        (self.folder / name).touch()

    def seconds_since_ready(self):
        return self.job.ended - (self.folder / "ready1").stat().st_mtime
