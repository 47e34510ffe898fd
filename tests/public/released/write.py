"""Records a release: `python write.py FOLDER`, with that release installed. It uses public names alone.

The folders beside this file are named after the commits that wrote them. Nothing in them is ever edited.
"""

import enum
import functools
import importlib
import inspect
import json
import os
import pickle
import runpy
import subprocess
import sys
import typing
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import typer.main
from flax import nnx, serialization

import te_cgemm as te

MODULES = ["", ".flax", ".nnx", ".recipe", ".sharding", ".errors"]
MODULES += [f".models.{name}" for name in ("attention", "deep", "gpt", "shapes", "training")]
LAYER = "-n 1 --num-devices-per-process 2 --collective-type all_gather"
REPORTS = {
    "check": f"check {LAYER} --backend ring",
    "explain": f"explain {LAYER}",
    "doctor": "doctor",
    "bench": f"bench {LAYER} --rounds 1 --backend ring --backend xla --save winners.json",
    "bench-single-gpu": "bench --single-gpu --tensor-parallel-size 2 --collective-type all_gather --rounds 1",
    "bench-model": "bench -n 1 --model deep --layers 2 --rounds 1",
}
RECIPE = te.recipe.DelayedScaling(amax_history_len=4)
OPTIONS = {"activations": ("silu", "linear"), "use_bias": True, "collective_gemm": True}
X = np.cos(np.arange(2 * 4 * 8, dtype=np.float32)).reshape(2, 4, 8)


def parameters(function, with_values):
    def shown(default):
        plain = with_values and isinstance(default, bool | int | float | str | enum.Enum | None)
        return "required" if default is inspect.Parameter.empty else repr(default) if plain else "optional"

    return [
        f"{each.name} {each.kind.name} {shown(each.default)}"
        for each in inspect.signature(function).parameters.values()
    ]


def describe(name, value):
    """A line for the name, and one for each argument, method and field. The cost model's figures may change."""
    if isinstance(value, type):
        own = [base for base in value.__mro__ if base.__module__.startswith("te_cgemm")]
        members = {key for base in own for key in vars(base) if key[0] != "_" or key == "__call__"} - {"scope"}
        lines = [line for key in sorted(members) for line in describe(f"{name}.{key}", getattr(value, key, None))]
        made_by = None if issubclass(value, enum.Enum | Exception | nnx.Variable) else value.__init__
    else:
        lines, made_by = [], value if inspect.isfunction(value) else None
    arguments = [each for each in parameters(made_by, value is not te.Hardware) if each[0] != "_"] if made_by else []
    place = [i if "KEYWORD_ONLY" not in each else "" for i, each in enumerate(arguments)]
    constant = f" = {value!r}" * (isinstance(value, int | float | str) and ".Hardware." not in name)
    return [name + constant, *(f"{name}({i}: {each})" for i, each in zip(place, arguments, strict=True)), *lines]


def names():
    for module in (importlib.import_module(f"te_cgemm{path}") for path in MODULES):
        # Without `__all__`, a module's own functions and classes, and its constants.
        own = [
            name
            for name, value in vars(module).items()
            if name[0] != "_" and (name.isupper() or getattr(value, "__module__", "") == module.__name__)
        ]
        for name in getattr(module, "__all__", own):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def choices(annotation):
    if isinstance(annotation, enum.EnumType):
        return [each.value for each in annotation]
    inner = typing.get_args(annotation)
    return (
        list(inner) if typing.get_origin(annotation) is typing.Literal else [x for each in inner for x in choices(each)]
    )


def flags():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
        runpy.run_module("te_cgemm", run_name="__main__")
    (app,) = started.call_args.args
    for (name, command), registered in zip(
        typer.main.get_command(app).commands.items(), app.registered_commands, strict=True
    ):
        declared = inspect.signature(registered.callback).parameters
        for each in command.params:
            default = "modelled" if each.rich_help_panel == "Hardware" else getattr(each.default, "value", each.default)
            for spelling in (spelling for spelling in each.opts if spelling[0] == "-"):
                yield f"{name} {spelling}: default {default}, repeats {each.multiple}, bare {each.is_flag}"
                yield from (f"{name} {spelling} {choice}" for choice in choices(declared[each.name].annotation))


def fields(document, path=""):
    if isinstance(document, dict):
        return {each for key, value in document.items() for each in (f"{path}.{key}", *fields(value, f"{path}.{key}"))}
    return {each for value in document for each in fields(value, f"{path}[]")} if isinstance(document, list) else set()


def in_fp8_on_two_devices(function, *args):
    with jax.set_mesh(te.make_mesh(devices=jax.devices()[:2])), te.autocast(True, RECIPE):
        return jax.tree.map(np.asarray, jax.jit(function)(*args))


def linen_step(variables):
    return jax.value_and_grad(lambda v: jnp.sin(te.flax.LayerNormMLP(16, **OPTIONS).apply(v, X)[0]).sum())(variables)


def new_linen_variables():
    return nn.unbox(te.flax.LayerNormMLP(16, **OPTIONS).init(jax.random.key(0), X))


def new_nnx_layer():
    return te.nnx.LayerNormMLP(8, 16, rngs=nnx.Rngs(0), **OPTIONS)


def nnx_step(state):
    return jax.value_and_grad(lambda s: jnp.sin(nnx.merge(nnx.graphdef(new_nnx_layer()), s)(X)[0]).sum())(state)


def dense_step(quantizers):
    return jax.value_and_grad(lambda q: jnp.sin(te.gemm(X, X[0].T, quantizer_set=q)).sum())(quantizers)


def write_states(folder):
    """Each after one step, so that the FP8 state is not the initial one, with what the next step gives."""
    variables = in_fp8_on_two_devices(new_linen_variables)
    variables["fp8_metas"] = in_fp8_on_two_devices(linen_step, variables)[1]["fp8_metas"]
    (folder / "linen.msgpack").write_bytes(serialization.to_bytes(variables))
    state = in_fp8_on_two_devices(lambda: nnx.state(new_nnx_layer()))
    state = nnx.merge_state(state, in_fp8_on_two_devices(nnx_step, state)[1].filter(te.nnx.Fp8Meta))
    (folder / "nnx.pickle").write_bytes(pickle.dumps(state))
    quantizers = in_fp8_on_two_devices(lambda: dense_step(te.QuantizerFactory.create_set())[1])
    (folder / "quantizers.pickle").write_bytes(pickle.dumps(quantizers))
    steps = {"linen": (linen_step, variables), "nnx": (nnx_step, state), "quantizers": (dense_step, quantizers)}
    following = {name: jax.tree.leaves(in_fp8_on_two_devices(*step)) for name, step in steps.items()}
    (folder / "next-step.msgpack").write_bytes(serialization.msgpack_serialize(following))


def hooks():
    axes = {"kernel_axes": (None, "tensor_sequence")}
    return te.collective_dot_general(te.CollectiveOp.ALL_GATHER, **axes), te.collective_einsum(
        te.CollectiveOp.REDUCE_SCATTER
    )


def models():
    """Each Linen one with its NNX twin. They name no FP8 recipe."""
    hook, experts = (
        te.nnx.make_dot_general_cls(None, te.CollectiveOp.ALL_GATHER),
        {"intermediate_size": 4, "use_ffn_bias": True},
    )
    return {
        "mlp": (te.flax.LayerNormMLP(16, **OPTIONS), new_nnx_layer()),
        "hooked": (
            nn.Dense(8, dot_general_cls=te.flax.make_dot_general_cls(None, te.CollectiveOp.ALL_GATHER)),
            nnx.Linear(8, 8, dot_general=hook(), rngs=nnx.Rngs(0)),
        ),
        "moe": (te.flax.MoEBlock(**experts), te.nnx.MoEBlock(8, rngs=nnx.Rngs(0), **experts)),
    }


def by_default_on_two_devices(function, name):
    """In FP8, which the experts did not have under the default recipe of 7eeaea9."""
    with jax.set_mesh(te.make_mesh(devices=jax.devices()[:2])), te.autocast(name != "moe"):
        return jax.tree.map(np.asarray, jax.jit(lambda: function(*models()[name]))())


def new_trees(linen, twin):
    return nn.unbox(linen.init(jax.random.key(0), X)), nnx.state(twin)


def outputs_of(trees, linen, twin):
    outputs = linen.apply(trees[0], X), nnx.merge(nnx.graphdef(twin), trees[1])(X)
    return [jax.tree.leaves(output)[0] for output in outputs]


def write_models(folder):
    stored = {"hooks": hooks()}
    for name in ("mlp", "hooked", "moe"):
        trees = by_default_on_two_devices(new_trees, name)
        stored[name] = trees, by_default_on_two_devices(functools.partial(outputs_of, trees), name)
    (folder / "models.pickle").write_bytes(pickle.dumps(stored))


def write_surface(folder):
    surface = {"names": list(names()), "flags": list(flags())}
    for name, arguments in REPORTS.items():
        output = subprocess.check_output([sys.executable, "-m", "te_cgemm", *arguments.split(), "--json"], cwd=folder)
        surface[name] = sorted(fields(json.loads(output)))
    (folder / "surface.json").write_text(json.dumps(surface, indent=0) + "\n")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    Path(sys.argv[1]).mkdir()
    write_states(Path(sys.argv[1]))
    write_models(Path(sys.argv[1]))
    write_surface(Path(sys.argv[1]))
