"""`te-cgemm explain`'s report on a built-in layer or model, beside plain XLA's."""

from collections.abc import Sequence
from typing import Any

import jax

from te_cgemm import context
from te_cgemm.benchmarks.request import Request
from te_cgemm.benchmarks.step import make_trainer
from te_cgemm.benchmarks.workloads import LayerWorkload
from te_cgemm.hardware import Hardware
from te_cgemm.mesh import make_mesh
from te_cgemm.recipe import RECIPES
from te_cgemm.schedule.explain import explain
from te_cgemm.schedule.explanation import Explanation
from te_cgemm.schedule.target import compiling_for

# Without a GPU nothing is autotuned, and XLA's untuned Triton GEMMs would stand in for cuBLAS's.
_OFFLINE = {"xla_gpu_enable_triton_gemm": False}


def explain_request(
    request: Request, devices: Sequence[Any], backward: bool, hardware: Hardware, offline: bool
) -> dict[str, Any]:
    platform = "cpu" if devices[0].platform == "cpu" else "gpu"
    (dp, fsdp, tpsp), shapes = request.mesh(len(devices)), request.shapes(len(devices), platform)
    mesh = make_mesh(dp, tpsp, fsdp=fsdp if request.model else None, devices=devices)
    recipe = RECIPES[request.quantize_recipe]() if request.quantize_recipe else None

    def one(collective: bool) -> Explanation:
        if not request.model:
            workload = LayerWorkload(request.kinds[-1], shapes, request.dtype, mesh, backward)
            return explain(
                workload.step(collective),
                workload.operands,
                hardware=hardware,
                compiler_options=_OFFLINE if offline else None,
            )
        trainer = make_trainer(request, shapes, mesh, collective)
        batch = jax.eval_shape(trainer.model.example_batch)
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=trainer.batch_sharding), batch)
        return explain(
            trainer.step,
            trainer.abstract_state,
            batch,
            hardware=hardware,
            compiler_options=_OFFLINE if offline else None,
        )

    with compiling_for(mesh), context.autocast(bool(recipe), recipe):
        ours, plain = one(True), one(False)
    about = {"device": devices[0].device_kind, "jax": jax.__version__, "mesh": dict(mesh.shape)}
    return about | ours.to_json() | {"plain": plain.to_json(), "speedup": plain.seconds / ours.seconds}
