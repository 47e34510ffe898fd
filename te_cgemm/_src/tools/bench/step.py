"""`te-cgemm bench --model`: a whole training step, with collectives on and off."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import AUTO
from te_cgemm._src.core.dispatch import use_backend
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.hardware.specs import peak_tflops_of
from te_cgemm._src.tools import outputs
from te_cgemm._src.tools.bench.flags import BenchFlags
from te_cgemm._src.tools.bench.timing import time_interleaved
from te_cgemm._src.tools.built_in import make_trainer
from te_cgemm._src.tools.check.compare import LIMITS
from te_cgemm._src.tools.explain.function import memory_of
from te_cgemm._src.tools.request import SpeedRequest

Row = dict[str, Any]
ON, OFF = "collectives on", "collectives off"


def bench_step(
    request: SpeedRequest, flags: BenchFlags, shapes: Shapes, mesh: Mesh, on_round: Callable[[], None]
) -> Row:
    device, steps, rows = jax.local_devices()[0].device_kind, dict[str, Any](), dict[str, Row]()
    peak = flags.peak_tflops or peak_tflops_of(device)
    if flags.min_utilization is not None and peak is None:
        raise UsageError(f"--min-utilization: the peak of {device} is unknown. Pass --peak-tflops.")
    trainers = {name: make_trainer(request, shapes, mesh, name == ON) for name in (ON, OFF)}

    state, report = None, Row()

    def advance(name: str) -> Any:
        nonlocal state
        state, loss, _ = steps[name](state, batch)
        return loss

    with jax.set_mesh(mesh), use_backend((flags.backend or [AUTO])[0]):
        batch = jax.jit(trainers[ON].model.example_batch, out_shardings=trainers[ON].batch_sharding)()
        for name, trainer in trainers.items():
            began = time.perf_counter()
            steps[name] = trainer.step.lower(trainer.abstract_state, batch).compile()
            rows[name] = {"name": name, "compile_seconds": time.perf_counter() - began, **memory_of(steps[name])}
            state = None  # Only one copy may be alive at a time.
            state = trainer.initial_state()
            rows[name]["first_loss"] = loss if math.isfinite(loss := float(advance(name))) else None
            if flags.dump_hlo and jax.process_index() == 0:
                path = flags.dump_hlo / f"{name.replace(' ', '-')}.after_optimizations.txt"
                with outputs.writing(path, report):
                    flags.dump_hlo.mkdir(parents=True, exist_ok=True)
                    path.write_text(steps[name].as_text(), encoding="utf-8")
        timings = time_interleaved({name: partial(advance, name) for name in steps}, flags.rounds, on_round)
    flops, causal = (trainers[ON].model.flops_per_step(causal=each) for each in (False, True))
    for name, (seconds, spread) in timings.items():
        tflops = flops / mesh.size / seconds / 1e12
        rows[name] |= {"seconds": seconds, "spread": spread, "speedup": timings[OFF].median / seconds}
        rows[name] |= {"tokens_per_second": shapes.batch * shapes.sequence / seconds, "tflops_per_device": tflops}
        rows[name]["utilization"] = peak and tflops / peak
        rows[name]["causal_utilization"] = peak and tflops / peak * causal / flops
    on, off = rows[ON]["first_loss"], rows[OFF]["first_loss"]
    if on is None or off is None or abs(on - off) > LIMITS[request.dtype] * abs(off):
        rows[ON]["wrong"] = [f"the first loss is {on} with collectives and {off} without"]
    case: Row = {"name": f"{request.model}-{request.dtype}", "pass": "training step", "ok": "wrong" not in rows[ON]}
    case |= {"sizes": {"layers": shapes.layers, **shapes.to_json()}, "candidates": list(rows.values())}
    return report | {"flops_per_step": flops, "causal_flops_per_step": causal, "peak_tflops": peak, "cases": [case]}
