"""The process that interprets kernels.

The interpreter has global state, runs JAX programs of its own and cannot recover from an error. Inside the caller's
program, whose devices hold all of XLA's threads, any of these could hang it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import jax
import numpy as np

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.kernels.sm90.collective_gemm import interpreter
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Operands, Problem

_GRACE_S = 0.2


@dataclass
class _Helper:
    line: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    process: subprocess.Popen[bytes] | None = None
    failure: Exception | None = None

    def ask(self, *request: object) -> list[np.ndarray]:
        if self.process is None:
            start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
            env = environment.whole() | {Variable.PLATFORMS: "cpu", "JAX_ENABLE_X64": "0"}
            self.process = subprocess.Popen(
                [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
            )
        assert self.process.stdin
        assert self.process.stdout
        try:
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()
            outcome = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            outcome = RuntimeError(f"The interpreter's process ended with the status {self.process.wait()}.")
        self.failure = outcome if isinstance(outcome, Exception) else None
        if self.failure:
            self.process.communicate()
            self.process = None
            raise self.failure
        return outcome


_helper = _Helper()


def interpret(product: Problem, peers: Peers, operands: Operands, leads: bool = True) -> list[np.ndarray]:
    """Zeros unless this device `leads` its group.

    Every device returns only once this process has no kernel left to interpret, because XLA ends the process if a
    device waits 40 s in a collective.
    """
    if leads:
        results = _helper.line.submit(_helper.ask, product, peers, jax.tree.map(np.asarray, operands)).result()
    else:
        results = [np.zeros(each.shape, each.dtype) for each in product.result_types(operands)]
        time.sleep(_GRACE_S)  # For the leader to get in line.
    if failure := _helper.line.submit(lambda: _helper.failure).result():
        raise failure
    return results


def serve() -> None:
    """Until the caller closes the pipe, or ends."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jax.config.update("jax_disable_most_optimizations", True)
    outcome = None
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while not isinstance(outcome, Exception):
            pickle.dump(outcome := interpreter.run(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
    os._exit(0)
