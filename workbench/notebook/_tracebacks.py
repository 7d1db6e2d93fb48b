"""Show a user's mistake as its message and the user's own lines. `%tb` and `%debug` still have every frame."""

import traceback
from types import TracebackType
from typing import Any

from ._mistakes import Mistake, as_mistake

_BOLD, _GREEN, _PLAIN = "\x1b[1m", "\x1b[32m", "\x1b[0m"


def shorten_tracebacks(shell: Any) -> None:
    """IPython keeps one custom handler, so an earlier one goes on getting the exceptions that it asked for."""
    earlier_kinds, earlier = shell.custom_exceptions, shell.CustomTB

    def show(shell: Any, kind: type, error: Exception, tb: TracebackType, tb_offset: int | None = None) -> Any:
        if isinstance(error, earlier_kinds):
            return earlier(kind, error, tb, tb_offset=tb_offset)
        if hasattr(error, "_render_traceback_") or not (mistake := as_mistake(error)):
            has_run = any(frame.f_globals is shell.user_global_ns for frame, _ in traceback.walk_tb(tb))
            return shell.showtraceback((kind, error, tb), tb_offset=tb_offset, running_compiled_code=has_run)
        vars(error)["_render_traceback_"] = lambda: _lines(shell, mistake)
        try:
            return shell.showtraceback((kind, error, tb))
        finally:
            del vars(error)["_render_traceback_"]

    shell.set_custom_exc((Exception, *earlier_kinds), show)


def _lines(shell: Any, mistake: Mistake) -> list[str]:
    headline, *details = mistake.message.splitlines()
    lines = [f"{_BOLD}{headline}{_PLAIN}", *details, ""]
    for frame in mistake.frames:
        if not (frame.line or "").startswith("get_ipython().run_"):  # what IPython turns a magic into
            place = " ".join(shell.compile.format_code_name(frame.filename) or ("File", frame.filename))
            function = f", in {frame.name}" if frame.name not in ("", "<module>") else ""
            lines += [f"{_GREEN}{place}, line {frame.lineno}{_PLAIN}{function}", f"    {frame.line}"]
    return [*lines, " ".join([*mistake.notes, "%tb shows the full traceback."])]
