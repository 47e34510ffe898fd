"""Run everything that needs a GPU, and write one report. README.md beside this file says how to use it."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from rows import CUPY, HOPPER, PYTEST, ROWS, TWO_GPUS, Row
from runner import ROOT, Budget, Failed, Json, OutOfTime, Runner

_UNFINISHED, _NOT_RUN = "unfinished", "not run"


def measure(row: Row, runner: Runner, available: Collection[str]) -> Json:
    """Return a row's outcome and figures."""
    if lacking := [need for need in row.needs if need not in available and not (runner.rehearses and need == TWO_GPUS)]:
        return {"outcome": _NOT_RUN, "reason": f"it needs {lacking[0]}", "figures": []}
    if runner.rehearses and not row.can_be_rehearsed:
        return {"outcome": _NOT_RUN, "reason": "a CPU cannot rehearse it", "figures": []}
    figures: list[Json] = []
    try:
        for figure in row.figures(runner):
            # A CPU's timings say nothing about any target.
            figures.append((replace(figure, most=None, least=None) if runner.rehearses else figure).to_json())
    except OutOfTime:
        return {"outcome": _UNFINISHED, "reason": "the budget is spent", "figures": figures}
    except Failed as error:
        return {"outcome": "failed", "reason": str(error), "figures": figures}
    except (LookupError, TypeError, ValueError) as error:
        return {"outcome": "failed", "reason": f"its last result cannot be read: {error!r}", "figures": figures}
    is_short = any(figure["met"] is False for figure in figures)
    return {
        "outcome": "rehearsed" if runner.rehearses else "short" if is_short else "done",
        "reason": "",
        "figures": figures,
    }


def show(name: str, result: Json) -> None:
    print(f"{name}: {result['outcome']}" + (f", because {result['reason']}" if result["reason"] else ""), flush=True)
    for figure in result["figures"]:
        value = "unknown" if figure["value"] is None else f"{figure['value']:.3g}"
        limits = " and ".join(f"at {side} {figure[side]:.3g}" for side in ("least", "most") if figure[side])
        verdict = f" ({limits}: {'met' if figure['met'] else 'MISSED'})" if limits else ""
        print(f"  {figure['what']}: {value}{verdict}", flush=True)


def parse_flags() -> tuple[argparse.Namespace, Callable[[str], None]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--report", type=Path, default=Path("te-cgemm-report.json"), help="It is saved after each program."
    )
    parser.add_argument("--only", action="append", choices=ROWS, help="Run this row. May be repeated.")
    parser.add_argument("--again", action="store_true", help="Forget what the report has of the rows that are run.")
    parser.add_argument("--budget", type=float, default=540, help="Seconds for this whole visit.")
    parser.add_argument("--timeout", type=float, default=300, help="Seconds for each program.")
    parser.add_argument("--rehearse", action="store_true", help="Try the rows that a CPU can run, at tiny sizes.")
    flags = parser.parse_args()
    if not (flags.budget > 0 and flags.timeout > 0):
        parser.error("Give --budget and --timeout a number of seconds above 0.")
    return flags, parser.error


def survey(rehearses: bool, refuse: Callable[[str], None]) -> set[str]:
    """Return which of the rows' needs this machine meets."""
    sys.path.insert(0, str(ROOT))
    from te_cgemm._src.hardware import gpus, specs

    count = 0 if rehearses else len(gpus.visible_gpus())
    if not (rehearses or (count and gpus.jax_has_cuda())):
        refuse(f"This needs an NVIDIA GPU and JAX's CUDA support. {gpus.INSTALL_CUDA} Or pass --rehearse.")
    met = {
        HOPPER: count and gpus.compute_capabilities() == {specs.HOPPER},
        TWO_GPUS: count > 1,
        CUPY: count and find_spec("cupy"),
        PYTEST: find_spec("pytest"),
    }
    return {need for need, is_met in met.items() if is_met}


def main() -> int:
    began = time.monotonic()
    flags, refuse = parse_flags()
    available = survey(flags.rehearse, refuse)
    doctor = Runner(flags.rehearse, Budget(120, began + 120), [], lambda: None)
    machine = doctor.json("-m", "te_cgemm", "doctor", "--json")
    report: Json = {"machine": machine, "rehearsal": flags.rehearse, "rows": {}}

    def save() -> None:
        draft = flags.report.with_name(f"{flags.report.name}.draft")
        draft.write_text(json.dumps(report, indent=1), encoding="utf-8")
        draft.replace(flags.report)

    try:
        earlier = json.loads(flags.report.read_bytes()) if flags.report.exists() else report
        if (earlier["machine"], earlier["rehearsal"]) != (machine, flags.rehearse):
            raise ValueError("it is from another machine or mode, or other versions")
        report["rows"] = {name: {"runs": [], **row} for name, row in earlier["rows"].items()}
        save()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        refuse(f"Cannot add to {flags.report} ({error!r}). Give another --report.")
    budget = Budget(flags.timeout, began + flags.budget)
    names = [name for name in ROWS if name in (flags.only or ROWS)]
    for name in names:
        if flags.again or name not in report["rows"]:
            report["rows"][name] = {"outcome": _UNFINISHED, "reason": "it has not begun", "figures": [], "runs": []}
    for name in names:
        result = report["rows"][name]
        result |= measure(ROWS[name], Runner(flags.rehearse, budget, result["runs"], save), available)
        save()
        show(name, result)
    outcomes = {report["rows"][name]["outcome"] for name in names}
    print(
        f"The report is in {flags.report}."
        + (" Run this again, without --again, to go on." if _UNFINISHED in outcomes else "")
    )
    return 1 if outcomes & {"failed", "short"} else 3 if _UNFINISHED in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
