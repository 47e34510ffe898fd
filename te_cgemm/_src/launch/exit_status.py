"""Learn the status that `SystemExit` is about to end the process with.

JAX waits at exit for every other rank, so a rank that exits with an error would hang its job. Python gives exit
handlers no way to tell that from success. The interpreter does read the exception's `code` just before it exits, with
no Python frame left, so that read is where this module listens.
"""

import atexit
import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def on_failing_exit(callback: Callable[[int, str], None]) -> None:
    """Call `callback(status, message)` when an uncaught `SystemExit` ends the main thread with a non-zero status."""
    slots = gc.get_referents(SystemExit.__dict__)[0]
    stored = slots["code"]

    def read(error: SystemExit) -> Any:
        code = stored.__get__(error)
        if sys._getframe().f_back is None and code is not None:
            status, message = (code & 0xFF, "") if isinstance(code, int) else (1, str(code))
            if status:
                callback(status, message)
        return code

    def install(descriptor: Any) -> None:
        slots["code"] = descriptor
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    install(property(read, stored.__set__))
    atexit.register(install, stored)  # Built-in types are torn down too late to free Python objects.
    if sys.version_info < (3, 12):
        sys.exit = _raise_system_exit  # The built-in one skips making the exception object.


def _raise_system_exit(status: Any = None, /) -> NoReturn:
    raise SystemExit(status)
