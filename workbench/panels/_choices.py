"""The tuner's drop-down lists, and the implementation, case and config that they select."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import torch

from serving_kernels._arguments import FLOATS

from .._cases import Case, Config, distinct, label, parameters_of, plain, values_of
from .._model_cases import cases_of, is_shaped_by_models, shape_for
from .._op import Impl
from ..ops._models import PRESETS

_BATCH_NAMES = ("tokens", "rows", "batch", "batch_size")
_INCUMBENT = "incumbent"


@dataclass(frozen=True)
class Selection:
    """`config` holds what differs from the incumbent. `cases` are the case at every batch size to sweep."""

    impl: Impl
    case: Case
    config: Config
    cases: list[Case]
    size: str | None


def _size_parameter(cases: list[Case]) -> str | None:
    sizes = [name for name in parameters_of(cases) if all(type(case.get(name)) is int for case in cases)]
    return max(sizes, key=lambda name: (name in _BATCH_NAMES, len({case[name] for case in cases})), default=None)


def _dropdown(name: str, options: Mapping[str, Any], selected: str | None = None) -> widgets.Dropdown:
    control = widgets.Dropdown(options=list(options.items()), description=name, layout={"width": "max-content"})
    control.style.description_width = "initial"
    control.index = list(options).index(selected) if selected else 0
    return control


def _by_label(values: list[Any]) -> dict[str, Any]:
    return {str(plain({"": value})[""]): value for value in values}


class Choices(widgets.VBox):
    """`controls` has a drop-down list for each of impl, model, case, the batch size, dtype and the config."""

    def __init__(self, impls: list[Impl], narrow: dict[str, Any], on_change: Callable[[], None]) -> None:
        op, self._on_change, self._is_quiet = impls[0].op, on_change, False
        has_models = is_shaped_by_models(op)
        asked = values_of(narrow.get("model", [])) if has_models else []
        cases = cases_of(op, [], {k: v for k, v in narrow.items() if k != "model" or not asked})
        self._size, self._declared = _size_parameter(op.cases), cases
        options: dict[str, dict[str, Any]] = {"impl": {impl.name: impl for impl in impls}}
        if has_models:
            shapes = {name: shape_for(op, name) for name in PRESETS}
            named = {m if str(m) in PRESETS else label(shape_for(op, m)): shape_for(op, m) for m in asked}
            options["model"] = named | {"as declared": {}} | shapes
        own = {self._size, "dtype" if isinstance(cases[0].get("dtype"), torch.dtype) else None}
        rests = distinct({k: v for k, v in case.items() if k not in own} for case in cases)
        varying = [name for name in parameters_of(rests) if len({label({name: r.get(name)}) for r in rests}) > 1]
        options["case"] = {label({name: rest.get(name) for name in varying}): rest for rest in rests}
        if self._size:
            sizes = {case[self._size] for case in cases}
            between = {2**power for power in range(31) if min(sizes) < 2**power < max(sizes)}
            options[self._size] = _by_label(sorted(sizes | between))
        if "dtype" in own:
            options["dtype"] = _by_label(
                [*(case["dtype"] for case in cases), *FLOATS * cases[0]["dtype"].is_floating_point]
            )
        self._case_controls = {name: _dropdown(name, values) for name, values in options.items()}
        self._config_controls: dict[str, widgets.Dropdown] = {}
        self._config_row = widgets.HBox(layout={"flex_flow": "row wrap"})
        shown = [control for control in self._case_controls.values() if len(control.options) > 1]
        super().__init__([widgets.HBox(shown, layout={"flex_flow": "row wrap"}), self._config_row])
        self._offer_configs()
        self._case_controls["impl"].observe(lambda _: self._offer_configs(), "index")
        for control in self._case_controls.values():
            control.observe(self._changed, "index")

    @property
    def controls(self) -> dict[str, widgets.Dropdown]:
        return self._case_controls | self._config_controls

    def _offer_configs(self) -> None:
        impl = self._case_controls["impl"].value
        self._config_controls = {
            name: _dropdown(name, {_INCUMBENT: _INCUMBENT} | _by_label([*values, impl.defaults[name]]))
            for name, values in impl.space.items()
        }
        for control in self._config_controls.values():
            control.observe(self._changed, "index")
        self._config_row.children = list(self._config_controls.values())

    def _changed(self, _: Any) -> None:
        if not self._is_quiet:
            self._on_change()

    def choose(self, values: Mapping[str, Any]) -> None:
        """Several controls at once, by the values that results show. A value that is not on offer is added."""
        self._is_quiet = True
        try:
            for name, value in values.items():
                control, text = self.controls[name], str(value)
                if text not in dict(control.options):
                    control.options = [*control.options, (text, value)]
                control.label = text
        finally:
            self._is_quiet = False
        self._on_change()

    def selection(self) -> Selection:
        chosen = {name: control.options[control.index][1] for name, control in self._case_controls.items()}
        impl, rest, shape = chosen.pop("impl"), chosen.pop("case"), chosen.pop("model", {})
        order = parameters_of(self._declared)
        case = dict(sorted((rest | shape | chosen).items(), key=lambda item: order.index(item[0])))
        config = {name: c.options[c.index][1] for name, c in self._config_controls.items() if c.index}
        if self._size is None:
            return Selection(impl, case, config, [case], None)
        sizes = {each[self._size] for each in self._declared if plain(rest).items() <= plain(each).items()}
        cases = [case | {self._size: size} for size in sorted({*sizes, case[self._size]})]
        return Selection(impl, case, config, cases, self._size)
