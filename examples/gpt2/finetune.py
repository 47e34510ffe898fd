"""Fine-tune GPT-2 on a text file:  te-cgemm run -n 4 examples/gpt2/finetune.py TEXT --tpsp 2"""

import contextlib
import math
import sys
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pretrained
import text
import typer

import te_cgemm as te
from te_cgemm.errors import BROKEN, USAGE, UsageError
from te_cgemm.models.gpt import Gpt
from te_cgemm.models.training import Trainer

Count = Annotated[int, typer.Option(min=1, max=2**31 - 1)]


def main(
    text_file: Path,
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hugging Face hub.")] = "distilbert/distilgpt2",
    steps: Count = 100,
    batch_size: Count = 8,
    seq_len: Count = 128,
    learning_rate: float = 5e-5,
    tpsp: Annotated[int, typer.Option(help="-1 takes all devices. DP takes those that remain.")] = -1,
    fsdp: Count = 1,
    collectives: Annotated[bool, typer.Option(help="Off leaves communication to XLA.")] = True,
    bfloat16: Annotated[bool, typer.Option(help="Compute in bfloat16. Parameters stay float32.")] = False,
    checkpoints: Annotated[Path | None, typer.Option(help="Save into this folder, and resume from it.")] = None,
    save_every: Count = 50,
) -> None:
    if not 0 <= learning_rate < math.inf:
        raise UsageError(f"--learning-rate is {learning_rate}: give a number such as 5e-5.")
    te.initialize()
    corpus = text.read_text(text_file) if jax.process_index() == 0 else ""
    folder = pretrained.find(model)
    tokens = text.from_rank_0(pretrained.tokenize(folder, corpus) if corpus else None)
    with pretrained.reading(folder / "config.json"):
        shapes = pretrained.load_shapes(folder, batch_size)
    longest = min(len(tokens) - 1, shapes.sequence)
    if seq_len > longest:
        raise UsageError(f"--seq-len is {seq_len}, but the text and the model allow {longest}. Give more text or less.")
    if batch_size * seq_len >= 2**31:
        raise UsageError(f"--batch-size is {batch_size}: no step holds so many tokens. Give a smaller one.")
    try:
        mesh = te.make_mesh(dp=1 if tpsp == -1 else -1, fsdp=fsdp, tpsp=tpsp)
    except ValueError as error:
        raise UsageError(f"--tpsp and --fsdp: {error}") from None
    dp, _, tpsp = mesh.axis_sizes
    shapes.require_fit(dp * fsdp, tpsp)
    if shapes.heads % tpsp:
        raise UsageError(f"The model has {shapes.heads} heads: give a --tpsp that divides that.")
    trainer = Trainer(Gpt(shapes, collectives, jnp.bfloat16 if bfloat16 else jnp.float32), mesh, learning_rate)

    with contextlib.ExitStack() as stack:
        saver = None
        if checkpoints:
            # Orbax renames a checkpoint into place once it is whole, so one that was cut short is never resumed.
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            saver = stack.enter_context(ocp.CheckpointManager(checkpoints.resolve(), options=options))
        done = (saver and saver.latest_step()) or 0
        with jax.set_mesh(mesh):
            abstract = trainer.abstract_state
        if saver and done:
            remedy = "Give the --model that it was saved with, or remove it to resume from an earlier step"
            with pretrained.reading(Path(saver.directory, str(done)), remedy):
                state = saver.restore(done, args=ocp.args.StandardRestore(abstract))
        else:
            with pretrained.reading(folder / "model.safetensors"), jax.set_mesh(mesh):
                state = trainer.initial_state(pretrained.load_params(folder, shapes))

        batches = te.shard_batches(text.windows(tokens, batch_size, seq_len, range(done, steps)), mesh)
        for step, batch in enumerate(batches, done + 1):
            with jax.set_mesh(mesh):
                state, loss, counted = trainer.step(state, batch)
            if jax.process_index() == 0:
                bar = "#" * (20 * step // steps)
                note = "" if counted else " skipped"
                print(f"[{bar:20}] step {step}/{steps} loss {float(loss):.6f}{note}", flush=True)
            if saver:  # After SIGTERM, all ranks reach a preemption at the same step.
                is_preempted = saver.reached_preemption(step)
                if is_preempted or step % save_every == 0 or step == steps:
                    saver.save(step, args=ocp.args.StandardSave(state), force=True)
                if is_preempted:
                    break


def hide_abandoned_reads(ignored: "sys.UnraisableHookArgs") -> None:
    """Hide the traceback in which each of Orbax's other reads ends once a restore has failed."""
    if str(ignored.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(ignored)


if __name__ == "__main__":
    sys.unraisablehook = hide_abandoned_reads
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=__doc__)(main)
    try:
        app()
    except UsageError as problem:
        print(problem, file=sys.stderr)
        sys.exit(USAGE)
    except OSError as problem:
        print(f"{problem}. Make room, or give --checkpoints another folder.", file=sys.stderr)
        sys.exit(BROKEN)
