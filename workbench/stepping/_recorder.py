"""Follow a program with `sys.settrace`, and record a step for each statement."""

import ast
import inspect
import itertools
import sys
import textwrap
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from serving_kernels.tooling import Programs, flattened, written_function

from ._plain import accesses, plain_value
from ._result import Access, Pointers, Source, Step

MAX_ELEMENTS = 2**24
_MAX_EVENTS_PER_STEP = 32


class _Truncated(BaseException):
    """Stops the program at a limit. It may be a program that would never end."""


@dataclass
class _Function:
    name: str
    source: Source
    statements: dict[int, tuple[int, int]]  # maps each line to the first and last line of its statement


@dataclass
class _Frame:
    function: _Function
    statement: tuple[int, int]
    seen: dict[str, Any] = field(default_factory=dict)  # the objects themselves, compared by identity to find changes
    values: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)


class Recorder:
    def __init__(self, programs: Programs, max_steps: int) -> None:
        self.steps: list[Step] = []
        self.sources: dict[str, Source] = {}
        self.cut: str | None = None
        self._programs, self._max_steps, self._elements = programs, max_steps, 0
        self._functions: dict[int, tuple[types.CodeType, _Function | None]] = {}
        self._stack: list[tuple[types.FrameType, _Frame]] = []
        self._accesses: list[Access] = []
        self.has_failed, self._line_events = False, itertools.count(1)

    def record(self, program: tuple[int, ...]) -> None:
        """Run the program and record its steps. If it raises, the last step is the statement that raised."""
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            self._programs.run([program], self._on_access)
        except _Truncated as cut:
            self.cut = str(cut)
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if id(code) not in self._functions:
            written = written_function(code)
            self._functions[id(code)] = code, None if written is None else self._read(written)
        if (function := self._functions[id(code)][1]) is None:
            return None
        if self._stack:
            self._record_step(calls=function.name)
        self._stack.append((frame, _Frame(function, function.statements[0])))
        self._record_step()
        self._stack[-1][1].statement = 0, 0
        return self._on_event

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        state = self._stack[-1][1]
        if self.has_failed:
            return None
        if (events := next(self._line_events)) > _MAX_EVENTS_PER_STEP * self._max_steps:  # a loop on one line
            raise _Truncated(f"it stops after {events - 1:,} lines; raise max_steps to see more")
        statement = state.function.statements.get(frame.f_lineno, state.statement) if event == "line" else None
        if event == "exception" and argument[0] is StopIteration:  # this is how a loop ends
            return self._on_event
        # A statement that spans several lines visits them in any order, and some of them twice.
        if statement != state.statement and state.statement != (0, 0):
            self.has_failed = event == "exception"
            self._record_step(returned=argument if event == "return" else None)
        if statement is not None:
            state.statement = statement
        elif event == "return":
            self._stack.pop()
        return self._on_event

    def _on_access(self, kind: str, pointers: Any, active: np.ndarray) -> None:
        self._accesses += accesses(kind.removesuffix("s"), pointers, active, self._programs.bounds)
        self._elements += active.size

    def _record_step(self, calls: str | None = None, returned: Any = None) -> None:
        if not self.has_failed:
            if len(self.steps) == self._max_steps:
                raise _Truncated(f"it stops after {self._max_steps:,} steps; raise max_steps to see more")
            if self._elements > MAX_ELEMENTS:
                raise _Truncated(f"it stops once its values hold {MAX_ELEMENTS:,} numbers; use smaller blocks")
        frame, state = self._stack[-1]
        variables = dict(flattened([*frame.f_locals.items(), *([] if returned is None else [("return", returned)])]))
        seen = state.seen
        changed = tuple(name for name, value in variables.items() if name not in seen or seen[name] is not value)
        state.seen, state.values, state.dtypes = variables, dict(state.values), dict(state.dtypes)
        for name in changed:
            state.dtypes.pop(name, None)
            state.values[name] = value = plain_value(variables[name], self._programs.bounds)
            self._elements += np.size(value.offsets if isinstance(value, Pointers) else value)
            if isinstance(value, np.ndarray):
                state.dtypes[name] = str(variables[name].dtype.scalar)
        (first, last), source = state.statement, state.function.source
        text = textwrap.dedent("\n".join(source.lines[first - source.first_line : last + 1 - source.first_line]))
        callers = tuple(caller.function.name for _, caller in self._stack[:-1])
        made, self._accesses = tuple(self._accesses), []
        step = Step(state.function.name, first, last, text, callers, state.values, state.dtypes, changed, made, calls)
        self.steps.append(step)

    def _read(self, function: types.FunctionType) -> _Function:
        lines, first_line = inspect.getsourcelines(function)
        indent = len(lines[0]) - len(lines[0].lstrip())
        text = "".join(line[indent:] if line[:indent].isspace() else line for line in lines)
        statements: dict[int, tuple[int, int]] = {}
        for node in ast.walk(ast.parse(text)):  # outer statements come first
            if isinstance(node, ast.stmt):
                body = getattr(node, "body", None)
                end = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
                while end > node.lineno and lines[end - 1].strip()[:1] in ("", "#"):
                    end -= 1
                extent = node.lineno + first_line - 1, end + first_line - 1
                statements.setdefault(0, extent)  # the signature
                statements |= dict.fromkeys(range(extent[0], extent[1] + 1), extent)
        name = function.__name__
        while name in self.sources:  # two helpers have the same name
            name += "'"
        self.sources[name] = Source(first_line, tuple(text.splitlines()))
        return _Function(name, self.sources[name], statements)
