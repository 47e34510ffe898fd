"""`te-cgemm doctor`."""

import importlib.metadata
import platform
from typing import Any

import te_cgemm
from te_cgemm import backends, gpus
from te_cgemm.cli import options, terminal
from te_cgemm.launch.placement import discover

_PACKAGES = ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "flax", "transformer-engine")


def doctor(as_json: options.Json = False) -> None:
    """Show versions, devices and links, and which backends can run here."""
    terminal.request_json(as_json)
    placement, visible = discover(), gpus.visible_gpus()
    if placement and placement.rank > 0:
        return
    report: dict[str, Any] = {
        "ok": True,
        "versions": {"te_cgemm": te_cgemm.__version__, "python": platform.python_version()}
        | dict(filter(None, map(_version, _PACKAGES))),
        "launcher": placement and f"{placement.launcher}, {placement.size} ranks",
        "gpus": gpus.describe() if visible else [],
        "nvlink": gpus.has_nvlink(),
        "backends": {name: _state(name) for name in backends.LISTED},
        "warnings": [f"This JAX has no CUDA support. {gpus.INSTALL_CUDA}"]
        if visible and not gpus.jax_has_cuda()
        else [],
    }
    if as_json:
        return terminal.print_json(report)
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    print(f"launcher: {report['launcher'] or 'none'}")
    print(
        f"GPUs: {len(visible)} visible, {'with' if report['nvlink'] else 'without'} NVLink", *report["gpus"], sep="\n  "
    )
    for name, state in report["backends"].items():
        print(f"backend {name}: {'yes' if state['usable'] else 'no'}, {state['reason']}")
    for warning in report["warnings"]:
        print(f"WARNING: {warning}")
    return None


def _state(name: str) -> dict[str, Any]:
    try:
        backend = backends.named(name)
    except (ImportError, RuntimeError) as error:  # As when jax and jaxlib do not match.
        return {"usable": False, "reason": f"it does not load ({error}); install JAX again"}
    return dict(zip(("usable", "reason"), backend.state(), strict=True))


def _version(package: str) -> tuple[str, str] | None:
    try:
        return package, importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
