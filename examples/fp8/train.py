"""Train a small GPT in FP8, on the bytes of a text:  te-cgemm run -n 2 examples/fp8/train.py TEXT"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import typer
from flax import linen as nn
from jax.experimental.multihost_utils import broadcast_one_to_all

import te_cgemm as te
from te_cgemm.models.gpt import RULES, Gpt
from te_cgemm.models.shapes import Shapes

RECIPES = {"current": te.recipe.Float8CurrentScaling(), "delayed": te.recipe.DelayedScaling()}
MICROBATCHES = 2
MODEL = Gpt(Shapes(hidden=64, ffn=256, batch=8, sequence=32, layers=2, heads=8, kv_heads=8, vocabulary=256))
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 2e-3, warmup_steps=30, decay_steps=200, end_value=2e-4)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE, b2=0.95))
Tree = dict[str, Any]


def initial_state() -> Tree:
    variables = nn.unbox(MODEL.init(jax.random.key(0), MODEL.example_batch()["tokens"]))
    return {"variables": variables, "optimizer": OPTIMIZER.init(variables["params"])}


def train_step(state: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
    microbatches = jax.tree.map(lambda rows: rows.reshape(MICROBATCHES, -1, rows.shape[1]), batch)

    def mean_loss(variables: Tree) -> jax.Array:
        return jax.lax.map(lambda part: MODEL.apply(variables, part, method="loss"), microbatches).mean()

    # Differentiate with respect to all variables. Optax gets the parameters, and next_fp8_state the FP8 state.
    old = state["variables"]
    loss, grads = jax.value_and_grad(mean_loss)(old)
    updates, optimizer = OPTIMIZER.update(grads["params"], state["optimizer"], old["params"])
    new = {"params": optax.apply_updates(old["params"], updates)}
    if "fp8_metas" in old:
        new["fp8_metas"] = te.next_fp8_state(old["fp8_metas"], grads["fp8_metas"])
    return {"variables": new, "optimizer": optimizer}, loss


def read_tokens(path: Path) -> np.ndarray:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise typer.BadParameter(f"{path} is not UTF-8. Save it as UTF-8.") from None
    if len(text) <= MODEL.shapes.sequence or "\0" in text:
        raise typer.BadParameter(f"{path} must be UTF-8 text of more than {MODEL.shapes.sequence} characters.")
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32)


def tokens_from_rank_0(path: Path) -> np.ndarray:
    """Read the text on rank 0 and broadcast it, because ranks that all read one pipe would each get a part of it."""
    tokens = read_tokens(path) if jax.process_index() == 0 else np.zeros(0, np.int32)
    count = int(broadcast_one_to_all(len(tokens)))
    return np.asarray(broadcast_one_to_all(np.resize(tokens, count)))


def restore(saver: ocp.CheckpointManager, step: int, like: Tree) -> Tree:
    try:
        return saver.restore(step, args=ocp.args.StandardRestore(like))
    except Exception as error:  # Orbax raises many kinds.
        remedy = "Give the --recipe that it was saved with, or another --checkpoints"
        raise typer.BadParameter(f"Cannot read step {step}: {ascii(error)[:200]}. {remedy}.") from None


def windows(tokens: np.ndarray, steps: range) -> Iterator[Tree]:
    """Yield each step's batch. It depends on the step's number alone, so a resumed run sees the same batches."""
    length = MODEL.shapes.sequence
    for step in steps:
        starts = np.random.default_rng(step).integers(len(tokens) - length, size=(MICROBATCHES * MODEL.shapes.batch, 1))
        rows = tokens[starts + np.arange(length + 1)]
        yield {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def main(
    text_file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    recipe: Annotated[
        Literal["default", "current", "delayed", "off"],
        typer.Option(help="The default is current scaling that also resumes a delayed run. Off trains in bfloat16."),
    ] = "default",
    steps: Annotated[int, typer.Option(min=1)] = 200,
    checkpoints: Annotated[
        Path | None, typer.Option(help="Resume from this folder, and save there at the end.")
    ] = None,
) -> None:
    te.initialize()
    tokens = tokens_from_rank_0(text_file)
    mesh = te.make_mesh(fsdp=1)
    if MODEL.shapes.heads % mesh.size:
        raise typer.BadParameter(f"The model has {MODEL.shapes.heads} heads. Use a number of GPUs that divides that.")
    replicated = jax.NamedSharding(mesh, jax.P())  # This model is small enough for every device to store all of it.
    step_once = jax.jit(train_step, out_shardings=replicated, donate_argnums=0)

    @contextlib.contextmanager
    def on_mesh() -> Iterator[None]:
        with jax.set_mesh(mesh), nn.logical_axis_rules(RULES), te.autocast(recipe != "off", RECIPES.get(recipe)):
            yield

    with on_mesh():
        state = jax.jit(initial_state, out_shardings=replicated)()
    with ocp.CheckpointManager(checkpoints.resolve()) if checkpoints else contextlib.nullcontext() as saver:
        done = (saver and saver.latest_step()) or 0
        if done:
            state = restore(saver, done, state)
        batches = te.shard_batches(windows(tokens, range(done, steps)), mesh)
        for step, batch in enumerate(batches, done + 1):
            with on_mesh():
                state, loss = step_once(state, batch)
            if jax.process_index() == 0:
                print(f"step {step} loss {float(loss):.6f}", flush=True)
        if saver and steps > done:
            saver.save(steps, args=ocp.args.StandardSave(state))


if __name__ == "__main__":
    typer.run(main)
