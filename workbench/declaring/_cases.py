"""Build, label and select cases. A case is the keyword arguments of an op's `inputs` function."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

Case = dict[str, Any]
Config = dict[str, Any]


def values_of(value: Any) -> list[Any]:
    """List the values in a list, range or array. Anything else, even a tuple, counts as a single value."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, (list, range)) else [value]


def grid(**axes: Any) -> list[Case]:
    """Build a case for every combination of the given lists, the last varying fastest. Join grids with `+`."""
    values = {name: values_of(axis) for name, axis in axes.items()}
    for name, axis in values.items():
        if not axis:
            raise ValueError(f"{name} has no values")
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a case or config to JSON values, which is also how results show it."""
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")


def label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in plain(values).items())


def distinct(cases: Iterable[Case]) -> list[Case]:
    return list({repr(sorted(plain(case).items())): case for case in cases}.values())


def completed(inputs: Callable[..., Any], case: Mapping[str, Any]) -> Case:
    """Fill in the defaults of `inputs`, so that equal cases look equal."""
    signature = inspect.signature(inputs)
    try:
        signature.bind(**case)
    except TypeError as error:
        raise ValueError(f"the case ({label(case)}) does not fit inputs{signature}: {error}") from None
    named = [p for p in signature.parameters.values() if p.name in case or p.default is not p.empty]
    return {p.name: p.default for p in named} | dict(case)


def parameters_of(cases: list[Case]) -> list[str]:
    return list(dict.fromkeys(name for case in cases for name in case))


def narrowed(cases: list[Case], extra: list[Case], wanted: Mapping[str, Any]) -> list[Case]:
    """Select from `cases` and `extra` by the wanted values. Values that no case has are substituted into `cases`."""
    known = parameters_of(cases)
    for name in wanted:
        if name not in known:
            raise ValueError(f"{name} is not a parameter of the cases, which have: {', '.join(known) or 'none'}")
    chosen: list[Case] = []
    for values in grid(**wanted):
        matches = [case for case in [*cases, *extra] if _has(case, values)]
        chosen += matches or _adapted(cases, values)
    return distinct(chosen)


def _has(case: Case, values: Mapping[str, Any]) -> bool:
    return plain(values).items() <= plain(case).items()


def _adapted(cases: list[Case], values: Mapping[str, Any]) -> list[Case]:
    for name, value in values.items():
        matches = [case for case in cases if _has(case, {name: value})]
        cases = matches or [case | {name: _converted(name, case.get(name), value)} for case in cases]
    return cases


def _converted(name: str, example: Any, value: Any) -> Any:
    """Convert `value` to the type of `example`: a command line or a file gives a dtype by its name."""
    if isinstance(example, torch.dtype) and isinstance(value, str):
        value = getattr(torch, value.removeprefix("torch."), value)
    if isinstance(value, str) and isinstance(example, (torch.dtype, int, float)):
        raise ValueError(f"{name} is {value!r} but must be a value like {_plain(example)}")
    return value
