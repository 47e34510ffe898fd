"""Running the measurements' programs one at a time, within a budget, and never the same one twice."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TINY = ("--batch-size=2", "--seq-len=16", "--hidden-in=32", "--hidden-out=48", "--rounds=2")
_TAIL, _GRACE_SECONDS = 6000, 10
Json = dict[str, Any]


class Failed(Exception):
    pass


class OutOfTime(Exception):
    pass


@dataclass
class Budget:
    """The seconds for one program, and the time at which the whole visit must be over."""

    timeout: float
    deadline: float
    is_untouched: bool = True

    def take(self) -> tuple[float, bool]:
        """Return the seconds that the next program gets, and whether it has failed if it needs more.

        The first program of a visit could never get longer, so it fails. A later one is tried again in the next visit.
        """
        left = self.deadline - time.monotonic()
        is_first, self.is_untouched = self.is_untouched, False
        if left <= 0 and not is_first:
            raise OutOfTime
        return min(self.timeout, max(left, 1)), is_first or self.timeout <= left


@dataclass
class Runner:
    """Runs the programs of one row. A program that is already among `runs` gives its stored outcome."""

    rehearses: bool
    budget: Budget
    runs: list[Json]
    save: Callable[[], None]

    def python(self, *arguments: str, prints_json: bool = False) -> Json:
        command = " ".join(("python", *arguments))
        run = next((run for run in self.runs if run["command"] == command), None)
        if run is None:
            run = {"command": command} | self._run(arguments, prints_json)
            self.runs.append(run)
            self.save()
        if run["status"] is None:
            raise Failed(f"`{command}` did not end in {run['seconds']:.0f} s")
        if run["status"] != 0:
            raise Failed(f"`{command}` exited with {run['status']}")
        return run

    def json(self, *arguments: str) -> Json:
        return self.python(*arguments, prints_json=True)["result"]

    def command(self, *arguments: str) -> Json:
        platform = "cpu" if self.rehearses else "gpu"
        return self.json("-m", "te_cgemm", *arguments, f"--platform={platform}", "--json")

    def bench(self, *arguments: str, tiny: Sequence[str] = TINY) -> list[dict[str, Json]]:
        """Return for each pass its candidates by name."""
        cases = self.command("bench", *arguments, *(tiny if self.rehearses else ()))["cases"]
        return [{row["name"]: row for row in case["candidates"]} for case in cases]

    def _run(self, arguments: Sequence[str], prints_json: bool) -> Json:
        limit, is_final = self.budget.take()
        # The clone comes first on the path, so the package need not be installed.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))}
        if self.rehearses:
            environment["JAX_PLATFORMS"] = "cpu"
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            began = time.monotonic()
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                process_group=0,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
            try:
                status = process.wait(limit)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                seconds = time.monotonic() - began
                _end(process)
            out.seek(0)
            err.seek(0)
            stdout, stderr = out.read(), err.read()
        if status is None and not is_final:
            raise OutOfTime
        run = {"status": status, "seconds": seconds}
        if status != 0:
            return run | {"stdout": stdout[-_TAIL:], "stderr": stderr[-_TAIL:]}
        return run | ({"result": json.loads(stdout)} if prints_json else {"stdout": stdout[-_TAIL:]})


def _end(process: subprocess.Popen) -> None:
    """Interrupt it first, so that it can end the ranks that it has started."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)
