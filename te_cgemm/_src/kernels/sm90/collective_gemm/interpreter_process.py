"""The child process that interprets kernels.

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
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem

_GRACE_S = 0.2  # The time that a group's leader gets to queue its request.


@dataclass
class _InterpreterClient:
    """The caller's end of the child process, which starts at the first request, and again after a failure."""

    queue: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    process: subprocess.Popen[bytes] | None = None
    failure: Exception | None = None

    def run(self, *request: object) -> list[np.ndarray]:
        if self.process is None:
            self.process = _start_process()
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


_client = _InterpreterClient()


def interpret(problem: Problem, peers: Peers, operands: GemmOperands, is_leader: bool = True) -> list[np.ndarray]:
    """Return the kernel's results on the device that leads its group, and zeros on the others.

    Every device returns only once this process has no kernel left to interpret, because XLA ends the process if a
    device waits 40 s in a collective.
    """
    if is_leader:
        results = _client.queue.submit(_client.run, problem, peers, jax.tree.map(np.asarray, operands)).result()
    else:
        results = [np.zeros(result.shape, result.dtype) for result in problem.result_types(operands)]
        time.sleep(_GRACE_S)
    if failure := _client.queue.submit(lambda: _client.failure).result():
        raise failure
    return results


def serve() -> None:
    """Answer requests in the child process, until one fails, or the caller closes the pipe or ends."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that is printed may get among the replies.
    jax.config.update("jax_disable_most_optimizations", True)
    outcome = None
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while not isinstance(outcome, Exception):
            request = pickle.load(sys.stdin.buffer)
            outcome = interpreter.run(*request)
            pickle.dump(outcome, replies)
            replies.flush()
    os._exit(0)


def _start_process() -> subprocess.Popen[bytes]:
    script = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    env = environment.whole() | {Variable.PLATFORMS: "cpu", "JAX_ENABLE_X64": "0"}
    return subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
