"""A slider over the steps of a trace."""

from typing import Any

import ipywidgets as widgets

from ..stepping import Trace
from ..views import StepView, trace_heading


class Stepper(widgets.VBox):
    def __init__(self, trace: Trace) -> None:
        self._trace, self._view = trace, StepView(trace)
        start = trace.position if trace.position is not None else len(trace.steps) - 1 if trace.fault else 0
        self.slider = widgets.IntSlider(start, 0, len(trace.steps) - 1, description="step", layout={"flex": "1"})
        self.slider.style.description_width = "initial"
        self.back = self._button("Back", "to the step before", self._back)
        self.into = self._button("Step", "to the next step, into helpers", self._into)
        self.over = self._button("Over", "to the next step outside any helper of this line", self._over)
        self.shown = widgets.HTML(self._view.html(start))
        self.slider.observe(self._show, "value")
        controls = widgets.HBox([self.back, self.into, self.over, self.slider])
        super().__init__([widgets.HTML(trace_heading(trace).html()), controls, self.shown])
        self.add_class("wb-stepper")

    @staticmethod
    def _button(text: str, tooltip: str, action: Any) -> widgets.Button:
        button = widgets.Button(description=text, tooltip=tooltip, layout={"width": "64px"})
        button.on_click(lambda _: action())
        return button

    def _back(self) -> None:
        self.slider.value -= 1

    def _into(self) -> None:
        self.slider.value += 1

    def _over(self) -> None:
        steps, now = self._trace.steps, self.slider.value
        later = range(now + 1, len(steps))
        depth = len(steps[now].callers)
        found = (i for i in later if len(steps[i].callers) <= depth and not steps[i].calls)
        self.slider.value = next(found, len(steps) - 1)

    def _show(self, _: Any) -> None:
        self.shown.value = self._view.html(self.slider.value)
