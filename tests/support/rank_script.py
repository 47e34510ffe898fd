"""A user's script. It sums over all ranks, and one rank may first misbehave: rank_script.py [FAULT [WHEN [RANK]]]"""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import te_cgemm as te
from te_cgemm._src.launch.placement import discover

parser = argparse.ArgumentParser()
parser.add_argument("fault", nargs="?", default="none")
parser.add_argument("when", nargs="?", default="after")
parser.add_argument("culprit", nargs="?", type=int, default=1)
parser.add_argument("--by-hand", nargs=3)
parser.add_argument("--timeout", type=float, default=120)
args = parser.parse_args()
by_hand = (args.by_hand[0], *map(int, args.by_hand[1:])) if args.by_hand else ()
rank = discover(*by_hand).rank


def mark(name):
    Path(os.environ["TEST_FOLDER"], name).touch()


def misbehave(when):
    if (when, rank) != (args.when, args.culprit):
        return
    mark("fault")
    match args.fault:
        case "raise":
            raise RuntimeError("the data is damaged")
        case "exit":
            sys.exit(7)
        case "raise_exit":
            raise SystemExit(7)
        case "exit_zero":
            sys.exit(0)
        case "kill" | "stop":
            os.kill(os.getpid(), signal.SIGKILL if args.fault == "kill" else signal.SIGSTOP)
        case "slow":
            ctypes.PyDLL(None).sleep(35)  # Holds the GIL, past gloo's limit on silence.
        case "sleep":
            subprocess.Popen(["sleep", "600"])
            time.sleep(600)


misbehave("before")
te.initialize(*by_hand, timeout=args.timeout)
te.initialize()

import jax  # noqa: E402

mesh = te.make_mesh(dp=2 if jax.device_count() == 4 else 1)
mark(f"joined-{rank}")
misbehave("after")
try:
    sys.exit(5)
except SystemExit as caught:
    assert caught.code == 5  # A caught exit is no failure.  # noqa: PT017


def total():
    return jax.lax.psum(jax.lax.psum(1.0 + jax.lax.axis_index(mesh.axis_names), "tensor_sequence"), "data")


result = float(jax.jit(jax.shard_map(total, mesh=mesh, in_specs=(), out_specs=jax.P()))())
sys.stdout.write(json.dumps({"rank": jax.process_index(), "total": result}) + "\n")
