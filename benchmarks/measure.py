"""Run everything that needs a GPU, and write one report. docs/bench.md says how to use it."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Json = dict[str, Any]
_TAIL, _GRACE_SECONDS = 6000, 20
_TINY = ["--batch-size=2", "--seq-len=16", "--hidden-in=32", "--hidden-out=48", "--rounds=2"]


@dataclass(frozen=True)
class Figure:
    what: str
    value: float | None
    most: float | None = None
    least: float | None = None

    def to_json(self) -> Json:
        low, high = self.least or 0, self.most or float("inf")
        has_target = self.value is not None and (self.least or self.most)
        return vars(self) | {"met": low <= self.value <= high if has_target else None}


class Failed(Exception):
    pass


class Runner:
    """Starts one program at a time, and keeps what each said."""

    def __init__(self, rehearses: bool, seconds: float) -> None:
        self.rehearses, self.seconds, self.runs = rehearses, seconds, list[Json]()

    def python(self, *arguments: str) -> str:
        environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if self.rehearses else {})
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            began, streams = time.monotonic(), {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams
            )
            try:
                status = process.wait(self.seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(process)
            out.seek(0), err.seek(0)
            stdout, stderr = out.read(), err.read()
        self.runs.append(
            {"command": " ".join(("python", *arguments)), "status": status, "seconds": time.monotonic() - began}
        )
        if status != 0:
            self.runs[-1] |= {"stdout": stdout[-_TAIL:], "stderr": stderr[-_TAIL:]}
            outcome = f"did not end in {self.seconds:g} s" if status is None else f"exited with {status}"
            raise Failed(f"`{self.runs[-1]['command']}` {outcome}")
        return stdout

    def json(self, *arguments: str) -> Json:
        result = json.loads(self.python(*arguments))
        self.runs[-1]["result"] = result
        return result

    def command(self, *arguments: str) -> Json:
        platform = "cpu" if self.rehearses else "gpu"
        return self.json("-m", "te_cgemm", *arguments, f"--platform={platform}", "--json")

    def bench(self, *arguments: str, tiny: Sequence[str] = _TINY) -> list[dict[str, Json]]:
        """For each pass, its candidates by name."""
        cases = self.command("bench", *arguments, *(tiny if self.rehearses else ()))["cases"]
        return [{row["name"]: row for row in case["candidates"]} for case in cases]


def _end(process: subprocess.Popen) -> None:
    """An interrupt first, so that it can end the ranks that it has started."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)


def fused_correctness(run: Runner) -> Iterator[Figure]:
    run.python("tests/support/fused.py")
    yield from ()


def fused_loopback(run: Runner) -> Iterator[Figure]:
    for preset in ("llama3-70b", "gpt3-175b"):
        passes = run.bench("--single-gpu", "--layer=layernorm_mlp", f"--preset={preset}", "--backend=fused")
        for name, rows in zip(("forward", "both passes"), passes, strict=True):
            yield Figure(f"{preset}, {name}: over the longer of GEMM and link", rows["fused"]["over_limit"], most=1.10)


def gpu_tests(run: Runner) -> Iterator[Figure]:
    """Each in a process of its own, so that a hang costs one result. Two are left to the rows above."""
    pytest = "-m", "pytest", "-q", "-p", "no:cacheprovider"
    listed = run.python(*pytest, "--collect-only", "tests/gpu", "-k", "not (virtual_ranks or loopback)").splitlines()
    outcomes = []
    for test in [line for line in listed if "::" in line][: 1 if run.rehearses else None]:
        try:
            outcomes.append("passed" if "1 passed" in run.python(*pytest, test) else "skipped")
        except Failed:
            outcomes.append("failed")
        run.runs[-1]["outcome"] = outcomes[-1]
    yield Figure("tests passed", outcomes.count("passed"), least=1)
    yield Figure("tests skipped", outcomes.count("skipped"))
    if failed := outcomes.count("failed"):
        raise Failed(f"{failed} of {len(outcomes)} tests failed or hung")


def ring_contention(run: Runner) -> Iterator[Figure]:
    for each in run.json("benchmarks/contention.py")["rows"]:
        yield Figure(f"{each['gemm']} beside a transfer on {each['held']} SMs: SMs' worth lost", each["lost"])


def fp8_mlp(run: Runner) -> Iterator[Figure]:
    mlp = "--num-processes=1", "--layer=layernorm_mlp", "--preset=llama3-8b", "--backend=auto"
    wide = run.bench(*mlp)[1]["auto"]["seconds"]
    for recipe in ("Float8CurrentScaling", "DelayedScaling"):
        narrow = run.bench(*mlp, f"--quantize-recipe={recipe}")[1]["auto"]["seconds"]
        yield Figure(f"{recipe}, both passes: times as fast as bfloat16", wide / narrow, least=1.4)


def training_step(run: Runner) -> Iterator[Figure]:
    tiny = [*_TINY, "--layers=1", "--vocabulary=64", "--peak-tflops=1"]
    for preset, sizes, least in (("gpt2", (), None), ("llama3-8b", ("--layers=4",), 0.5)):
        (rows,) = run.bench("--num-processes=1", "--model=gpt", f"--preset={preset}", *sizes, tiny=tiny)
        yield Figure(f"{preset}: share of peak", rows["collectives on"]["causal_utilization"], least=least)


def loss(run: Runner) -> Iterator[Figure]:
    _, found = run.bench("--num-processes=1", "--layer=linear_cross_entropy", "--preset=llama3-8b")
    for key, what, most in (("seconds", "time", 1), ("temporary_bytes", "temporary memory", 1 / 3)):
        yield Figure(f"{what} over the plain loss's", found["auto"][key] / found["plain"][key], most=most)


def grouped_gemm(run: Runner) -> Iterator[Figure]:
    for preset in ("mixtral-8x7b", "deepseek-v3"):
        passes = run.bench("--single-gpu", f"--preset={preset}", tiny=_TINY[1:])
        for name, rows in zip(("forward", "both passes"), passes, strict=True):
            yield Figure(f"{preset}, {name}: over one cuBLAS GEMM", rows["grouped"]["cost"], most=1.25)


def real_gradients(run: Runner) -> Iterator[Figure]:
    for layer in ((), ("--layer=linear_cross_entropy",), ("--layer=moe",)):
        cases = run.command("check", *layer)["cases"]
        worst = max(error for case in cases for error in case["errors"].values())
        yield Figure(f"{' '.join(('check', *layer))}: largest error", worst, most=cases[0]["limit"])


def real_overlap(run: Runner) -> Iterator[Figure]:
    for flags in (
        ("--preset=llama3-70b", "--layer=layernorm_mlp"),
        ("--preset=mixtral-8x7b",),
        ("--preset=deepseek-v3",),
    ):
        yield Figure(f"{flags[0]}, both passes: auto's speed-up", run.bench(*flags)[1]["auto"]["speedup"], least=1)
    (rows,) = run.bench("--model=gpt", "--preset=llama3-8b", "--layers=4")
    yield Figure("four layers of llama3-8b: the step's speed-up", rows["collectives on"]["speedup"], least=1)


@dataclass(frozen=True)
class Machine:
    gpus: int
    is_hopper: bool
    rehearses: bool

    def lacks(self, row: Callable[..., Any]) -> str:
        needs = {
            "a Hopper GPU": row in (fused_correctness, fused_loopback) and not self.is_hopper,
            "two GPUs or more": row in (real_gradients, real_overlap) and self.gpus < 2,
            "a GPU and CuPy: pip install cupy-cuda13x": row is ring_contention
            and not (self.gpus and find_spec("cupy")),
            'pytest: pip install ".[test]"': row in (fused_correctness, gpu_tests) and not find_spec("pytest"),
        }
        return next((f"it needs {need}" for need, is_missing in needs.items() if is_missing), "")


ROWS = {
    row.__name__: row
    for row in (
        fused_correctness,
        fused_loopback,
        gpu_tests,
        ring_contention,
        fp8_mlp,
        training_step,
        loss,
        grouped_gemm,
        real_gradients,
        real_overlap,
    )
}


def measured(row: Callable[[Runner], Iterator[Figure]], machine: Machine, seconds: float) -> Json:
    if reason := machine.lacks(row):
        return {"outcome": "not run", "reason": reason, "figures": []}
    runner, figures, failure = Runner(machine.rehearses, seconds), [], ""
    try:
        for figure in row(runner):
            # A CPU's timings say nothing about any target.
            figures.append((replace(figure, most=None, least=None) if machine.rehearses else figure).to_json())
    except Failed as error:
        failure = str(error)
    except (LookupError, TypeError, ValueError) as error:
        failure = f"its last result cannot be read: {error!r}"
    is_short = any(each["met"] is False for each in figures)
    outcome = "failed" if failure else "rehearsed" if machine.rehearses else "short" if is_short else "done"
    return {"outcome": outcome, "reason": failure, "figures": figures, "runs": runner.runs}


def show(name: str, result: Json) -> None:
    print(f"{name}: {result['outcome']}{', because ' * bool(result['reason'])}{result['reason']}", flush=True)
    for each in result["figures"]:
        targets = [
            f" (at {side} {each[side]:.3g}: {'met' if each['met'] else 'MISSED'})"
            for side in ("most", "least")
            if each[side]
        ]
        value = "unknown" if each["value"] is None else f"{each['value']:.3g}"
        print(f"  {each['what']}: {value}{''.join(targets)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--report", type=Path, default=Path("te-cgemm-report.json"), help="It is updated after each row."
    )
    parser.add_argument("--only", action="append", choices=ROWS, help="Run this row. May be repeated.")
    parser.add_argument("--timeout", type=float, default=1800, help="Seconds for each program.")
    parser.add_argument("--rehearse", action="store_true", help="Try the rows that a CPU can run, at tiny sizes.")
    flags = parser.parse_args()
    from te_cgemm._src.hardware import gpus
    from te_cgemm._src.hardware.specs import HOPPER

    count = 0 if flags.rehearse else len(gpus.visible_gpus())
    if not (flags.rehearse or (count and gpus.jax_has_cuda())):
        parser.error(f"This needs an NVIDIA GPU and JAX's CUDA support. {gpus.INSTALL_CUDA} Or pass --rehearse.")
    machine = Machine(count, bool(count) and gpus.compute_capabilities() == {HOPPER}, flags.rehearse)
    about = Runner(flags.rehearse, 300).json("-m", "te_cgemm", "doctor", "--json")
    report = {"machine": about, "rehearsal": flags.rehearse, "rows": {}}

    def save() -> None:
        draft = flags.report.with_name(f"{flags.report.name}.draft")
        draft.write_text(json.dumps(report, indent=1), encoding="utf-8")
        draft.replace(flags.report)

    try:
        earlier = json.loads(flags.report.read_bytes()) if flags.report.exists() else report
        if (earlier["machine"], earlier["rehearsal"]) != (about, flags.rehearse):
            raise ValueError("it is from another machine or mode, or other versions")
        report["rows"] = dict(earlier["rows"])
        save()
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"Cannot add to {flags.report} ({error!r}). Give another --report.")
    for name in flags.only or ROWS:
        print(f"running {name}", file=sys.stderr, flush=True)
        report["rows"][name] = measured(ROWS[name], machine, flags.timeout)
        save()
        show(name, report["rows"][name])
    print(f"The report is in {flags.report}.")
    return int(any(each["outcome"] in ("failed", "short") for each in report["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
