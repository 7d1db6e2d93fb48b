"""`wb.trace`: step through one program of a Triton kernel."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from serving_kernels.tooling import arguments as argument
from serving_kernels.tooling import autotuning

from ..common import copies_on
from ..declaring import Impl, Inputs, Op, TooLarge, chosen_config, label, make_inputs, only_impl
from ..stepping import Trace, trace_call
from ._tensors import cases_to_check, with_tensors

MAX_INPUT_ELEMENTS = 2**24


def trace(
    target: Any,
    /,
    *args: Any,
    program: int | tuple[int, ...] | None = None,
    launch: int | str = 0,
    config: Mapping[str, Any] | None = None,
    max_steps: int = 2000,
    **keywords: Any,
) -> Trace:
    """Run one program of a Triton kernel in the interpreter, and record each statement's values and accesses.

    `target` is an implementation, and other keywords then choose its case and config. Or it is any function that
    launches kernels, `kernel[grid]` included, followed by its arguments, which are copied and so left unchanged.

    program: its index in the grid, where -1 is the last. By default one that fails or reaches `max_steps`, or else 0.
    launch: which launch, by its index or its kernel's name. The launches before it run in full.
    config: launcher arguments to use in place of the defaults.
    max_steps: the trace is cut after this many statements.
    tensors: for an implementation, as in `check`. `sample=` then chooses among a signature's samples.
    """
    index, max_steps = _index(program), argument.integer("max_steps", max_steps, 1)
    if not isinstance(launch, str):
        launch = argument.integer("launch", launch, 0)
    config, shown = dict(config or {}), None
    if isinstance(target, (Op, Impl)):
        if args:
            raise TypeError(f"{target.name} takes its inputs from a case; to pass your own, trace its .function")
        impl = only_impl(target, preferred="triton")
        impl = only_impl(with_tensors([impl], keywords.pop("tensors", None), keywords)[0])
        config = {name: keywords.pop(name) for name in impl.space if name in keywords} | config
        function, (case, keywords) = impl.function, _inputs(impl.op, keywords)
        shown = case | impl.defaults
    else:
        function = _launcher(target)

    own_args, own_keywords = copies_on("cpu", (args, keywords))
    with autotuning() as launches:
        result = trace_call(lambda: function(*own_args, **own_keywords, **config), launch, index, max_steps)
    setting = label(({} if shown is None else shown | config) | chosen_config(launches))
    return dataclasses.replace(result, notes=(*filter(None, [setting]), *result.notes))


def _index(program: Any) -> tuple[int, ...] | None:
    if program is None:
        return None
    axes = tuple(program) if isinstance(program, (tuple, list)) else (program,)
    if not 1 <= len(axes) <= 3:
        raise ValueError(f"program has {len(axes)} axes but must have 1 to 3")
    if program == -1:
        return -1, -1, -1
    return (*(argument.integer("program", axis, -(2**31)) for axis in axes), 0, 0)[:3]


def _launcher(target: Any) -> Callable[..., Any]:
    if hasattr(target, "arg_names"):
        raise TypeError("a kernel needs its grid: write wb.trace(kernel[grid], arguments...)")
    if not callable(target):
        raise TypeError(f"target is {type(target).__name__} but must be an implementation, or a function to call")
    return target


def _inputs(op: Op, wanted: Mapping[str, Any]) -> tuple[dict[str, Any], Inputs]:
    """Return the first case that is small enough, with the same inputs that `check` uses on this machine."""
    cases = cases_to_check(op, wanted)
    for case in cases:
        with contextlib.suppress(TooLarge):
            return case, make_inputs(op, case, max_elements=MAX_INPUT_ELEMENTS)
    size = f"a tensor of over {MAX_INPUT_ELEMENTS:,} elements"
    raise ValueError(f"the case ({label(cases[0])}) has {size}, which is too large to trace: choose a smaller one")
