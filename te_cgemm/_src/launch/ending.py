"""How the main program ended. Python does not tell exit handlers, and JAX's would hold a failed rank at a barrier."""

import dis
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, NoReturn


class RankFailure(NamedTuple):
    text: str  # It continues the words "Rank N".
    status: int


class Ending:
    """An observer that calls `notify` when the main program is over, before Python waits for threads that may hang."""

    def __init__(self, notify: Callable[[], None] = lambda: None) -> None:
        self.is_over = False
        self._notify = notify
        self._error: BaseException | None = None
        main = threading.main_thread().ident or 0
        self._outermost = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[main])][-1]
        threading._register_atexit(self._conclude)  # type: ignore[attr-defined]
        if sys.version_info >= (3, 12):
            tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
            sys.monitoring.use_tool_id(tool, "te_cgemm")
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, self._on_unwind)
            sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
        else:
            sys.exit = self._exit

    def failure(self) -> RankFailure | None:
        """Return how the program failed, if it did. Before its end, this describes the exception being handled."""
        error = self._error if self.is_over else sys.exception()
        if error is None:
            return None
        if isinstance(error, SystemExit):
            status = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
            return RankFailure(f"exited with status {status}.", status) if status else None
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        return RankFailure(describe(error, with_traceback=not self.is_over), status)

    @property
    def is_unknown(self) -> bool:
        """Whether the status is unknown. Of a `raise SystemExit`, Python 3.11 shows only that there was no return."""
        last_opcode = dis.opname[self._outermost.f_code.co_code[self._outermost.f_lasti]]
        return self.is_over and self._error is None and not last_opcode.startswith("RETURN")

    def _conclude(self) -> None:
        trace = getattr(sys, "last_traceback", None)
        if trace and trace.tb_frame is self._outermost:
            self._error = sys.last_value
        self.is_over = True
        self._notify()

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        if code is self._outermost.f_code and sys._getframe(1) is self._outermost:
            self._error = error

    def _exit(ending, status: Any = None, /) -> NoReturn:
        """Stand in for `sys.exit` on Python 3.11, and record the status only if nothing catches the exception."""

        class Witness:
            def __del__(self) -> None:
                if sys._getframe().f_back is None:  # With no frame beneath, the interpreter drops the exception.
                    ending._error = SystemExit(status)

        errors = [SystemExit(status)]  # A variable would keep the exception alive, through its traceback.
        vars(errors[0])["_witness"] = Witness()
        raise errors.pop()


def describe(error: BaseException, with_traceback: bool = True) -> str:
    summary = f"raised {traceback.format_exception_only(error)[0].splitlines()[0]}"
    if not with_traceback:
        return summary
    trace = "".join(traceback.format_exception(error)).rstrip()
    return f"{summary}\n{trace[-100_000:]}"
