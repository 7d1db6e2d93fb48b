"""The tuner's drop-down lists, and the implementation, case and config that they select."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import torch

from serving_kernels.tooling import FLOATS

from ..declaring import Case, Config, Impl, Op, distinct, label, parameters_of, plain, values_of
from ..model_shapes import PRESETS, cases_of, is_shaped_by_models, shape_for
from ..recorded_calls import is_recorded
from ..tuning import Trial

_BATCH_NAMES = ("tokens", "rows", "batch", "batch_size")
_INCUMBENT = "(incumbent)"


@dataclass(frozen=True)
class Selection:
    """What the lists select. `config` overrides the incumbent, and `cases` is the case at every size to sweep."""

    impl: Impl
    case: Case
    config: Config
    cases: list[Case]
    size: str | None


def _size_parameter(cases: list[Case]) -> str | None:
    sizes = [name for name in parameters_of(cases) if all(type(case.get(name)) is int for case in cases)]
    return max(sizes, key=lambda name: (name in _BATCH_NAMES, len({case[name] for case in cases})), default=None)


def _dropdown(name: str, options: Mapping[str, Any]) -> widgets.Dropdown:
    layout, style = {"width": "max-content"}, {"description_width": "initial"}
    return widgets.Dropdown(options=list(options.items()), description=name, layout=layout, style=style)


def _chosen(control: widgets.Dropdown) -> Any:
    """Read the selection by its index, since `value` lags behind while observers run, and confuses 1 with True."""
    return control.options[control.index][1]


def _select(control: widgets.Dropdown, value: Any) -> None:
    """Select a value by the text that results show for it."""
    if str(value) not in dict(control.options):
        control.options = [*control.options, (str(value), value)]
    control.label = str(value)


def _by_label(values: list[Any]) -> dict[str, Any]:
    return {str(plain({"": value})[""]): value for value in values}


def _shapes(op: Op, narrow: Mapping[str, Any], first: Case) -> dict[str, Case]:
    """The parameter values that each listed model sets. As in every command, a keyword overrides the model."""
    if is_recorded(op) or not is_shaped_by_models(op):
        return {"as declared": {}}
    asked = values_of(narrow.get("model", first.get("model", [])))
    models = {m if str(m) in PRESETS else label(shape_for(op, m)): m for m in asked}
    models |= ({} if "model" in first else {"as declared": None}) | {name: name for name in PRESETS}
    return {
        name: {k: v for k, v in shape_for(op, model).items() if k == "model" or k not in narrow} if model else {}
        for name, model in models.items()
    }


class Choices(widgets.HBox):
    def __init__(self, impls: list[Impl], narrow: dict[str, Any], on_change: Callable[[], None]) -> None:
        op, self._on_change, self._is_muted = impls[0].op, on_change, False
        # Recorded calls exist only at their own model, sizes and dtypes.
        self._is_recorded = is_recorded(op)
        separate = {"model"} if is_shaped_by_models(op) and not self._is_recorded else set()
        self._declared = cases = cases_of(op, [], {k: v for k, v in narrow.items() if k not in separate})
        self._size, self._parameters = _size_parameter(op.cases), {}
        if self._size:
            sizes = {case[self._size] for case in cases}
            between = {2**power for power in range(31) if min(sizes) < 2**power < max(sizes)}
            offered = sizes if self._is_recorded else sizes | between
            self._parameters[self._size] = _dropdown(self._size, _by_label(sorted(offered)))
        if isinstance(dtype := cases[0].get("dtype"), torch.dtype) and not self._is_recorded:
            dtypes = [*(case["dtype"] for case in cases), *FLOATS * dtype.is_floating_point]
            self._parameters["dtype"] = _dropdown("dtype", _by_label(dtypes))
        rests = distinct({k: v for k, v in case.items() if k not in {*separate, *self._parameters}} for case in cases)
        self._varying = [name for name in parameters_of(rests) if len({label({name: r.get(name)}) for r in rests}) > 1]
        self._impl = _dropdown("impl", {impl.name: impl for impl in impls})
        self._model = _dropdown("model", _shapes(op, narrow, cases[0]))
        self._case = _dropdown("case", {label({n: rest.get(n) for n in self._varying}): rest for rest in rests})
        self._configs: dict[str, widgets.Dropdown] = {}
        self._config_row = widgets.HBox(layout={"flex_flow": "row wrap"})
        controls = [self._impl, self._model, self._case, *self._parameters.values()]
        shown = [control for control in controls if len(control.options) > 1]
        super().__init__([*shown, self._config_row], layout={"display": "contents"})  # they wrap in the parent's rows
        self._offer_configs()
        self._impl.observe(lambda _: self._offer_configs(), "index")
        for control in controls:
            control.observe(self._changed, "index")

    @property
    def controls(self) -> dict[str, widgets.Dropdown]:
        return {"impl": self._impl, "model": self._model, "case": self._case} | self._parameters | self._configs

    def _offer_configs(self) -> None:
        impl = _chosen(self._impl)
        self._configs = {
            name: _dropdown(
                name, {_INCUMBENT: _INCUMBENT} | _by_label([*values, impl.defaults.get(name, next(iter(values)))])
            )
            for name, values in impl.space.items()
        }
        for control in self._configs.values():
            control.observe(self._changed, "index")
        self._config_row.children = list(self._configs.values())

    def _changed(self, _: Any) -> None:
        if not self._is_muted:
            self._on_change()

    @contextlib.contextmanager
    def _as_one_change(self) -> Iterator[None]:
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False
        self._on_change()

    def choose(self, size: int | None, trial: Trial | None) -> None:
        """Select a size, a trial's implementation and config, or both. A value that is not listed is added."""
        with self._as_one_change():
            if self._size and size is not None:
                _select(self._parameters[self._size], size)
            if trial is not None:
                self._impl.label = trial.impl
                for name, control in self._configs.items():
                    _select(control, trial.config.get(name, _INCUMBENT))

    def copy_selection(self, other: "Choices") -> None:
        """Select what `other` does, as far as these lists have it."""

        def copy(mine: Mapping[str, widgets.Dropdown], theirs: Mapping[str, widgets.Dropdown]) -> None:
            for name in mine.keys() & theirs.keys():
                if theirs[name].label in dict(mine[name].options):
                    mine[name].label = theirs[name].label

        with self._as_one_change():
            for name in ("_impl", "_model", "_case"):
                copy({name: getattr(self, name)}, {name: getattr(other, name)})
            copy(self._parameters, other._parameters)
            copy(self._configs, other._configs)

    def selection(self) -> Selection:
        impl, shape, rest = map(_chosen, (self._impl, self._model, self._case))
        self._case.layout.display = "none" if shape.keys() >= set(self._varying) else None
        values = rest | shape | {name: _chosen(control) for name, control in self._parameters.items()}
        case = {name: values[name] for name in parameters_of(self._declared) if name in values}
        config = {name: _chosen(control) for name, control in self._configs.items() if control.index}
        if self._size is None:
            return Selection(impl, case, config, [case], None)
        sizes = {each[self._size] for each in self._declared if plain(rest).items() <= plain(each).items()}
        if self._is_recorded and (size := case[self._size]) not in sizes:
            case[self._size] = min(sizes, key=lambda recorded: abs(recorded - size))
        cases = [case | {self._size: size} for size in sorted({*sizes, case[self._size]})]
        return Selection(impl, case, config, cases, self._size)
