"""The `te-cgemm` command. Nothing here imports JAX until a rank needs it."""

import dataclasses
import enum
import inspect
import math
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import te_cgemm
from te_cgemm._src.config.errors import BROKEN, USAGE, JobError, UsageError
from te_cgemm._src.tools.commands import bench, check, doctor, explain, run, terminal

_LARGEST = 2**31 - 1
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _add(command: Callable[..., int | None], **settings: bool) -> None:
    """Register a command, which returns its exit status.

    It may take a dataclass of flags as one argument. Typer is then shown each of the fields as a flag.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def from_flags(**given: Any) -> None:
        terminal.request_json(given.get("as_json", False))
        values = {name: _without_enums(value) for name, value in given.items()}
        for name, value in values.items():
            _require_sensible(name, value)
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        raise typer.Exit(command(**values) or 0)

    flags: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        flags += members[name].values() if name in members else [parameter]
    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    from_flags.__signature__ = signature  # type: ignore[attr-defined]
    app.command(command.__name__, help=command.__doc__, context_settings=settings)(from_flags)


def _require_sensible(name: str, value: Any) -> None:
    """Refuse a huge number, and NaN, which passes Typer's ranges. A huge seed or time limit does no harm."""
    most = math.inf if name in ("seed", "timeout") else _LARGEST
    if isinstance(value, int | float) and not value <= most:
        raise UsageError(f"--{name.replace('_', '-')} is {value}: give a number of at most {min(most, _LARGEST):,}.")


def _without_enums(value: Any) -> Any:
    """Return a choice as a string, and repeated choices without their duplicates."""
    if isinstance(value, list) and all(isinstance(choice, enum.Enum) for choice in value):
        return [choice.value for choice in dict.fromkeys(value)]
    return value.value if isinstance(value, enum.Enum) else value


_add(check.check)
_add(run.run, allow_interspersed_args=False, ignore_unknown_options=True)
_add(bench.bench)
_add(explain.explain)
_add(doctor.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"te-cgemm {te_cgemm.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tensor-parallel JAX layers that hide their collectives behind the GEMMs.

    Exit status: 0 passed, 1 a result is wrong, 2 a usage error, 3 the job broke.
    """


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its ranks.
    try:
        app(prog_name="te-cgemm")
    except (UsageError, JobError) as error:
        sys.exit(terminal.fail(str(error), USAGE if isinstance(error, UsageError) else BROKEN))
    except OSError as error:
        terminal.say(f"Cannot use {error.filename or 'the output'}: {error.strerror or error}.")
        sys.stdout = None  # Or Python would try to flush it again, and report that too.
        sys.exit(BROKEN)
