"""How the main program ended. Python does not tell exit handlers, and JAX's would hold a failed rank at a barrier."""

import dis
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn


class Ending:
    """Calls `notify` when the main program is over, before Python waits for threads that may never end."""

    def __init__(self, notify: Callable[[], None] = lambda: None) -> None:
        self.is_over, self._notify = False, notify
        self._error: BaseException | None = None
        *_, (self._outermost, _) = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        threading._register_atexit(self._conclude)  # type: ignore[attr-defined]
        if sys.version_info >= (3, 12):
            tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
            sys.monitoring.use_tool_id(tool, "te_cgemm")
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, self._on_unwind)
            sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
        else:
            sys.exit = self._exit

    def failure(self) -> tuple[str, int] | None:
        """What follows the words "Rank N", and the exit status. Before the end, it tells of what is being handled."""
        error = self._error if self.is_over else sys.exception()
        if isinstance(error, SystemExit):
            status = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
            return (f"exited with status {status}.", status) if status else None
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        return None if error is None else (describe(error, with_traceback=not self.is_over), status)

    @property
    def is_unknown(self) -> bool:
        """Python 3.11 shows nothing of a `raise SystemExit`, except that the program did not return."""
        last = dis.opname[self._outermost.f_code.co_code[self._outermost.f_lasti]]
        return self.is_over and self._error is None and not last.startswith("RETURN")

    def _conclude(self) -> None:
        if (trace := getattr(sys, "last_traceback", None)) and trace.tb_frame is self._outermost:
            self._error = sys.last_value
        self.is_over = True
        self._notify()

    def _on_unwind(self, code: Any, offset: int, error: BaseException) -> None:
        if code is self._outermost.f_code and sys._getframe(1) is self._outermost:
            self._error = error

    def _exit(ending, status: Any = None, /) -> NoReturn:
        class Witness:
            def __del__(self) -> None:  # With no frame beneath, it is the interpreter that drops the exception.
                ending._error = ending._error if sys._getframe().f_back else SystemExit(status)

        errors = [SystemExit(status)]  # A variable would keep the exception alive, through its traceback.
        vars(errors[0])["_witness"] = Witness()
        raise errors.pop()


def describe(error: BaseException, with_traceback: bool = True) -> str:
    summary = f"raised {traceback.format_exception_only(error)[0].splitlines()[0]}"
    return f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()[-100_000:]}" if with_traceback else summary
