"""The page of a trace, which lists its steps, and the view of one step with its source, values and memory."""

import re
from dataclasses import dataclass
from html import escape

from ..common import handles
from ..stepping import Step, Trace
from . import _accesses, _values
from ._code import highlighted
from ._page import Page, count
from ._strips import MUTED, small_print

_MAX_STEPS_LISTED = 40
_MAX_BLOCKS_DRAWN = 4
_CODE = "font-family:monospace;font-size:12px;line-height:17px"


def trace_heading(trace: Trace) -> Page:
    ending = "stopped by a fault" if trace.fault else "cut short" if trace.cut else "ran to its end"
    return Page(
        f"Trace of {trace.kernel}, program {list(trace.program[: _axes(trace)])}: {ending}",
        [trace.fault or "", f"The trace is cut: {trace.cut}." if trace.cut else ""],
    )


def _axes(trace: Trace) -> int:
    return max([1, *(axis + 1 for axis, size in enumerate(trace.grid) if size > 1)])


def _conditions(trace: Trace) -> str:
    facts = f"{count(len(trace.steps), 'step')}, in a grid of {list(trace.grid[: _axes(trace)])}."
    before = f"It follows {', '.join(trace.launches[:-1])}." if len(trace.launches) > 1 else ""
    return " ".join(filter(None, [facts, before, *(note.rstrip(".") + "." for note in trace.notes)]))


def _effects(trace: Trace, step: Step) -> list[str]:
    accesses = [
        "stopped before it " * (access is _accesses.faulting_access(trace))
        + _accesses.summary(access, trace.tensors.get(access.tensor))
        for access in step.accesses
    ]
    return accesses + ([f"enters {step.calls}"] if step.calls else [])


@handles("page", Trace)
@dataclass
class _TracePage:
    trace: Trace

    def text(self) -> str:
        trace = self.trace
        end = len(trace.steps) if trace.position is None else trace.position + 1
        start = max(0, end - _MAX_STEPS_LISTED)
        lines = [trace_heading(trace).text()]
        if start:
            lines.append(f"Steps 0 to {start - 1} are in .steps, or see .at(step).")
        for position, step in enumerate(trace.steps[start:end], start):
            indent = "    " * len(step.callers)
            lines.append(f"{position:4}  line {step.line:<4}{indent}{' '.join(step.source.split())}")
            changes = [f"{name} = {_values.brief(step.values[name])}" for name in step.changed]
            changes = [", ".join(changes)] if step.source.startswith("def ") else changes
            lines += [f"{'':19}{indent}{effect}" for effect in [*_effects(trace, step), *changes]]
        return "\n".join([*lines, _conditions(trace)])

    def html(self) -> str:
        trace, is_overview = self.trace, self.trace.position is None and not self.trace.fault
        position = len(trace.steps) - 1 if trace.position is None else trace.position
        return trace_heading(trace).html() + StepView(trace).html(position, is_overview)


class StepView:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._code = {name: highlighted(list(source.lines), "python") for name, source in trace.sources.items()}
        touched = {access.tensor for step in trace.steps for access in step.accesses}
        self._access_maps = [_accesses.AccessMap(trace, name) for name in trace.tensors if name in touched]

    def html(self, position: int, is_overview: bool = False) -> str:
        """Draw one step. An overview draws all the accesses so far in the same strong colours."""
        trace, step = self._trace, self._trace.steps[position]
        place = " &rsaquo; ".join(map(escape, [*step.callers, step.function]))
        effects = escape("; ".join(_effects(trace, step)))
        title = f"<b>Step {position}</b>: {place}, line {step.line}" + (f": {effects}" if effects else "")
        memory = "".join(picture.html(position, is_overview) for picture in self._access_maps)
        legend = _accesses.legend(trace) if memory else ""
        return (
            f'<div style="{_CODE}"><div style="margin:4px 0">{title}</div><div style="display:flex;flex-wrap:wrap">'
            f'<div style="flex:3 1 480px;overflow-x:auto;margin:0 16px 6px 0">{self._source(position)}</div>'
            f'<div style="flex:2 1 390px;overflow-x:auto">{self._variables(step)}</div></div>'
            f'<div style="display:flex;flex-wrap:wrap">{memory}</div>{legend}</div>{small_print(_conditions(trace))}'
        )

    def _source(self, position: int) -> str:
        trace, step = self._trace, self._trace.steps[position]
        marker = "#e334" if trace.fault and position == len(trace.steps) - 1 else "#eb04"
        lines = []
        for number, code in enumerate(self._code[step.function], trace.sources[step.function].first_line):
            shade = f";background:{marker}" if step.line <= number <= step.last_line else ""
            style = f"white-space:pre-wrap;padding-left:96px;text-indent:-96px{shade}"
            lines.append(f'<div style="{style}"><span {MUTED}>{number:3}</span>  {code}</div>')
        return "".join(lines)

    @staticmethod
    def _variables(step: Step) -> str:
        """Show the variables that the step set, then those that its statement mentions, then the rest."""
        words = set(re.findall(r"\w+", step.source))
        ranked = sorted(step.values, key=lambda name: (name not in step.changed, name not in words))
        blocks = [name for name in ranked if _values.is_block(step.values[name])][:_MAX_BLOCKS_DRAWN]
        drawn = [_values.block_html(name, step.values[name], step.dtypes.get(name)) for name in blocks]
        listed = []
        for name in ranked:
            if name not in blocks and _values.brief(step.values[name]) != name:  # a tensor's own pointer
                text = escape(f"{name} = {_values.brief(step.values[name], 4)}").replace(" ", "&nbsp;")
                listed.append(f"<b>{text}</b>" if name in step.changed else text)
        return f"{''.join(drawn)}<div>{', '.join(listed)}</div>"
