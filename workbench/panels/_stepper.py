"""The stepper: a slider and buttons that move through the steps of a trace."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ..stepping import Trace
from ..views import StepView, trace_heading
from ._output import LiveOutput


class Stepper(widgets.VBox):
    def __init__(self, trace: Trace) -> None:
        self._trace, self._view = trace, StepView(trace)
        start = trace.position if trace.position is not None else len(trace.steps) - 1 if trace.fault else 0
        self.slider = widgets.IntSlider(start, 0, len(trace.steps) - 1, description="step", layout={"flex": "1"})
        self.slider.style.description_width = "initial"
        self.back = self._button("Back", "to the previous step", lambda now: now - 1)
        self.into = self._button("Step", "to the next step, into helpers", lambda now: now + 1)
        self.over = self._button("Over", "to the next step outside any helper of this line", self._step_over)
        self.shown = widgets.HTML(self._view.html(start))
        self.slider.observe(self._show, "value")
        controls = widgets.HBox([self.back, self.into, self.over, self.slider])
        self._heading = widgets.HTML(trace_heading(trace).html())
        super().__init__([self._heading, controls, self.shown])
        self.add_class("wb-stepper")

    def display(self) -> None:
        """Show the stepper in the running cell, with a still of its current step for the saved notebook."""
        output = LiveOutput(self)

        def keep(_: Any) -> None:
            output.set_still(repr(self._trace.at(self.slider.value)), self._heading.value + self.shown.value)

        output.set_still(repr(self._trace), self._trace._repr_html_())
        self.shown.observe(keep, "value")
        output.display()

    def _button(self, text: str, tooltip: str, destination: Callable[[int], int]) -> widgets.Button:
        button = widgets.Button(description=text, tooltip=tooltip, layout={"width": "64px"})
        button.on_click(lambda _: self.slider.set_trait("value", destination(self.slider.value)))
        return button

    def _step_over(self, now: int) -> int:
        steps = self._trace.steps
        depth = len(steps[now].callers)
        found = (i for i in range(now + 1, len(steps)) if len(steps[i].callers) <= depth and not steps[i].calls)
        return next(found, len(steps) - 1)

    def _show(self, _: Any) -> None:
        self.shown.value = self._view.html(self.slider.value)
