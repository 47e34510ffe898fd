"""`te-cgemm explain`'s report on a built-in layer or model, beside plain XLA's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.hardware.stand_ins import compiling_for
from te_cgemm._src.tools.explain.function import explain
from te_cgemm._src.tools.models.deep import Deep
from te_cgemm._src.tools.models.gpt import Gpt
from te_cgemm._src.tools.models.training import Trainer
from te_cgemm._src.tools.request import SpeedRequest
from te_cgemm._src.tools.workloads import arrange, make_workload, recipe_of


def make_trainer(request: SpeedRequest, shapes: Shapes, mesh: jax.sharding.Mesh, collective: bool) -> Trainer:
    model_type = Gpt if request.model == "gpt" else Deep
    return Trainer(model_type(shapes, collective, jnp.dtype(request.dtype)), mesh)


def explain_request(
    request: SpeedRequest, devices: Sequence[jax.Device], backward: bool, hardware: Hardware | None, **options: Any
) -> dict[str, Any]:
    mesh, shapes, about = arrange(request, devices)
    with compiling_for(mesh), recipe_of(request):
        if request.model:
            trainer = make_trainer(request, shapes, mesh, collective=True)
            step = trainer.step
            arguments: list[Any] = [trainer.abstract_state, trainer.abstract_batch]
        else:
            kind = request.kinds[0 if request.layer else -1]
            workload = make_workload(kind, shapes, request.dtype, mesh, backward=backward)
            step = workload.step(collective=True)
            arguments = [workload.operand_types]
        return about | explain(step, *arguments, hardware=hardware, **options).to_json()
