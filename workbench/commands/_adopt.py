"""`wb.adopt`: bring someone's kernel into the workbench, unchanged."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.tooling import Autotuned, Diversion, autotuning, launches_to

from ..checking import TIMEOUT
from ..common import tensors_in
from ..declaring import Impl, Op, adopted_impl, adopted_op, make_inputs
from ..isolation import gpu_lock, make_worker
from ..recorded_calls import Calls, not_recorded, on_calls

_OPTIONS = ["name", "scratch", "contiguous", "allow_tf32", "allow_fp8_accumulation", "repeatable", "cache", "nbytes"]
_OPTIONS += ["compare", "rtol", "atol", "flops", "producer", "distribution", "reseed"]


def adopt(launcher: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Impl:
    """Make an implementation of an unchanged launcher, from a torch reference and the arguments of one example call.

    Both functions are called with those arguments, whose tensors are copied. Whatever the reference writes or returns
    is compared, and any further values that the launcher returns are not. The configs of its `triton.autotune` kernels
    become its config space. The example's layout is the contract, so a wrong result on another layout is only a note.

    In place of the example, pass the result of `record_calls`. Its signatures become the cases. Its arguments are
    passed by name where both functions have that name, and otherwise in order. Keywords are added to every call.

    These keywords of `op` are taken too, unless the launcher has a parameter of that name: `name`, `scratch`,
    `contiguous`, `allow_tf32`, `allow_fp8_accumulation`, `repeatable`, `cache`, `nbytes`, `compare`, `rtol`, `atol`,
    `flops`, `producer`, `distribution` and `reseed`.
    """
    if hasattr(launcher, "arg_names"):
        raise TypeError("a Triton kernel needs its grid: adopt the function that launches it, or kernel[grid]")
    for name, function in (("launcher", launcher), ("reference", reference)):
        if not callable(function):
            raise TypeError(f"{name} is {type(function).__name__} but must be a function")
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and not _takes(launcher, name)}
    if any(isinstance(value, Calls) for value in args):
        declared, positional = _recorded_op(launcher, reference, args, kwargs, options)
    else:
        declared, positional = adopted_op(launcher, reference, args, kwargs, options)
    scout = _Scout(adopted_impl(declared, launcher, positional, []))
    autotuned: list[Autotuned] = []
    # Whatever goes wrong here goes wrong again in a check, which reports it properly.
    with contextlib.suppress(Exception), gpu_lock(), make_worker(scout, torch.cuda.is_available()) as worker:
        autotuned = worker.call("autotuned_launches", timeout=TIMEOUT)
    return adopted_impl(declared, launcher, positional, autotuned)


def _recorded_op(
    launcher: Callable[..., Any],
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    added: dict[str, Any],
    options: dict[str, Any],
) -> tuple[Op, list[str]]:
    if len(args) > 1:
        raise TypeError("recorded calls stand for all the positional arguments: pass any others by keyword")
    calls: Calls = args[0]
    calls._require_values()

    def both_take(name: str) -> bool:
        return _takes(launcher, name) and _takes(reference, name)

    first = next(iter(calls))
    names = [name for name in first if name not in added and (name not in calls._optional or both_take(name))]
    for path, kind in not_recorded({name: first[name] for name in names}).items():
        raise ValueError(f"{path} is a {kind}, which cannot be recorded: pass it to adopt by keyword, or use calls.map")
    in_order = names[: max((index + 1 for index, name in enumerate(names) if not both_take(name)), default=0)]
    by_name = {name: first[name] for name in names if name not in in_order} | added
    declared, positional = adopted_op(launcher, reference, [first[name] for name in in_order], by_name, options)
    new_names = dict(zip(names, names, strict=True)) | dict(zip(in_order, positional, strict=True))
    added_tensors = {name: value for name, value in added.items() if tensors_in([value])}  # the example has the rest

    def renamed(**call: Any) -> dict[str, Any]:
        if call.keys() - calls._optional != first.keys() - calls._optional:
            differ = f"({', '.join(first)}) and ({', '.join(call)})"
            raise ValueError(f"the calls have different arguments, {differ}: make them the same with calls.map")
        return {new: call[old] for old, new in new_names.items()} | added_tensors

    return on_calls(declared, calls.map(renamed), {}, lambda *_: {}), positional


def _takes(function: Callable[..., Any], name: str) -> bool:
    with contextlib.suppress(ValueError):  # one of torch's built-in functions has no signature
        return name in inspect.signature(function).parameters
    return False


class _Scout:
    def __init__(self, impl: Impl) -> None:
        self._impl = impl

    def autotuned_launches(self) -> list[Autotuned]:
        """On a GPU the launcher runs once, without timing any config. On a CPU its kernels are skipped."""
        skipping = Diversion(lambda _: not torch.cuda.is_available(), lambda *_: None)
        seen: list[Autotuned] = []

        def first(kernel: str, configs: list[Any]) -> Any:
            seen.append(Autotuned(kernel, configs))
            return configs[0]

        with contextlib.suppress(Exception), autotuning(first), launches_to(skipping):
            self._impl.function(**make_inputs(self._impl.op, self._impl.op.cases[0]))
        return seen
