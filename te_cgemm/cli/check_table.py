"""The check's report, for people."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def show_table(report: dict[str, Any]) -> None:
    console, sizes = Console(highlight=False, markup=False), report["sizes"]
    console.width = max(console.width, 130)
    dp, tpsp = report["mesh"].values()
    console.print(f"{report['processes']} process(es) on {report['device']}, DP{dp} x TPSP{tpsp}, JAX {report['jax']}")
    console.print(
        f"batch {sizes['batch']}, sequence {sizes['sequence']}, hidden {sizes['hidden_in']} -> {sizes['hidden_out']}; "
        f"the oracle checks {report['oracle_tokens']} of {sizes['batch'] * sizes['sequence']} tokens"
    )
    table = Table("case", "backend", "tensor", "error", "limit", "", box=box.SIMPLE_HEAD)
    for case in report["cases"]:
        errors = case["errors"]
        if case["ok"] and len({name for pair in case["backends"] for name in pair}) > 1:  # There are many of these.
            errors = {f"worst of {len(errors)}": max(errors.values())}
        for row, (tensor, error) in enumerate(errors.items()):
            ok = all(each["ok"] for each in case["comparisons"] if each["tensor"] == tensor)
            heading = ("", "") if row else (case["name"], case["backend"])
            figures = ("not finite" if error is None else f"{error:.1e}", f"{case['limit']:.1e}")
            table.add_row(*heading, tensor, *figures, "ok" if ok else "WRONG", style=None if ok else "bold red")
    console.print(table)
    for case in report["cases"]:
        for failure in case["failures"]:
            console.print(f"{case['name']}: {failure}", style="red", soft_wrap=True)
    for backend, peers in {name: kind for case in report["cases"] for name, kind in case["peers"].items()}.items():
        console.print(f"The backend {backend} ran on {peers} peers.")
    passed = sum(case["ok"] for case in report["cases"])
    verdict = f"{'PASSED' if report['ok'] else 'FAILED'}: {passed} of {len(report['cases'])} cases are right"
    console.print(f"{verdict} on {report['platform'].upper()}.", style="bold green" if report["ok"] else "bold red")
    for warning in report["warnings"]:
        console.print(f"WARNING: {warning}", style="bold yellow", soft_wrap=True)
