"""`wb.adopt`: bring someone's kernel into the workbench, unchanged."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from serving_kernels.tooling import Autotuned, Diversion, autotuning, launches_to

from ..checking import TIMEOUT
from ..declaring import Impl, adopted_impl, adopted_op, make_inputs
from ..isolation import gpu_lock, make_worker

_OPTIONS = ["name", "scratch", "contiguous", "allow_tf32", "allow_fp8_accumulation", "repeatable", "cache", "nbytes"]
_OPTIONS += ["compare", "rtol", "atol"]


def adopt(launcher: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Impl:
    """Make an implementation of an unchanged launcher, from a torch reference and the arguments of one example call.

    Both functions are called with those arguments, whose tensors are copied. Whatever the reference writes or returns
    is compared, and any further values that the launcher returns are not. The configs of its `triton.autotune` kernels
    become its config space. The example's layout is the contract, so a wrong result on another layout is only a note.

    These keywords of `op` are taken too, unless the launcher has a parameter of that name: `name`, `scratch`,
    `contiguous`, `allow_tf32`, `allow_fp8_accumulation`, `repeatable`, `cache`, `nbytes`, `compare`, `rtol` and `atol`.
    """
    if hasattr(launcher, "arg_names"):
        raise TypeError("a Triton kernel needs its grid: adopt the function that launches it, or kernel[grid]")
    for name, function in (("launcher", launcher), ("reference", reference)):
        if not callable(function):
            raise TypeError(f"{name} is {type(function).__name__} but must be a function")
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs and not _takes(launcher, name)}
    declared, positional = adopted_op(launcher, reference, args, kwargs, options)
    scout = _Scout(adopted_impl(declared, launcher, positional, []))
    autotuned: list[Autotuned] = []
    # Whatever goes wrong here goes wrong again in a check, which reports it properly.
    with contextlib.suppress(Exception), gpu_lock(), make_worker(scout, torch.cuda.is_available()) as worker:
        autotuned = worker.call("autotuned_launches", timeout=TIMEOUT)
    return adopted_impl(declared, launcher, positional, autotuned)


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
            self._impl.function(**make_inputs(self._impl.op, {}))
        return seen
