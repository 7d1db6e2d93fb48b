"""`wb.trace`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from serving_kernels.tooling import arguments as argument

from ..common import copies_on
from ..declaring import Impl, Inputs, Op, TooLarge, label, make_inputs, resolve
from ..model_shapes import cases_of
from ..stepping import Trace, trace_call

MOST_INPUT_ELEMENTS = 2**24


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
    """Run one program of a Triton kernel in the interpreter, and keep each statement's values and accesses.

    `target` is an implementation, and other keywords then choose its case and config. Or it is any function that
    launches kernels, `kernel[grid]` included, followed by its arguments, which are copied and so left unchanged.

    program: its index in the grid. By default the first that fails or is cut, or else program 0.
    launch: which launch, by its index or its kernel's name. Those before it run whole.
    config: launcher arguments to use in place of the defaults.
    max_steps: the trace is cut after this many statements.
    """
    index, max_steps = _index(program), argument.integer("max_steps", max_steps, 1)
    if not isinstance(launch, str):
        launch = argument.integer("launch", launch, 0)
    config, notes = dict(config or {}), []
    if isinstance(target, (Op, Impl)):
        if args:
            raise TypeError(f"{target.name} takes its inputs from a case; to pass your own, trace its .function")
        impl = _only_impl(target)
        config = {name: keywords.pop(name) for name in impl.space if name in keywords} | config
        function, (case, keywords) = impl.function, _inputs(impl.op, keywords)
        notes.append(label(case | impl.defaults | config))
    else:
        function = _launcher(target)

    own_args, own_keywords = copies_on("cpu", (args, keywords))
    result = trace_call(lambda: function(*own_args, **own_keywords, **config), launch, index, max_steps)
    return dataclasses.replace(result, notes=(*filter(None, notes), *result.notes))


def _index(program: Any) -> tuple[int, ...] | None:
    if program is None:
        return None
    axes = tuple(program) if isinstance(program, (tuple, list)) else (program,)
    if not 1 <= len(axes) <= 3:
        raise ValueError(f"program has {len(axes)} axes but must have 1 to 3")
    return (*(argument.integer("program", axis, 0) for axis in axes), 0, 0)[:3]


def _only_impl(target: Op | Impl) -> Impl:
    impls = resolve([target])
    if len(impls) > 1 and "triton" in impls[0].op.impls:
        return impls[0].op["triton"]
    if len(impls) > 1:
        raise ValueError(
            f"{target.name} has several implementations; choose one of: {', '.join(i.name for i in impls)}"
        )
    return impls[0]


def _launcher(target: Any) -> Callable[..., Any]:
    if hasattr(target, "arg_names"):
        raise TypeError("a kernel needs its grid: write wb.trace(kernel[grid], arguments...)")
    if not callable(target):
        raise TypeError(f"target is {type(target).__name__} but must be an implementation, or a function to call")
    return target


def _inputs(op: Op, wanted: Mapping[str, Any]) -> tuple[dict[str, Any], Inputs]:
    """Those of the first case that is small enough: the very data that `check` uses on this machine."""
    cases = cases_of(op, op.checks, wanted)
    for case in cases:
        try:
            return case, make_inputs(op, case, most_elements=MOST_INPUT_ELEMENTS)
        except TooLarge:
            continue
    raise ValueError(
        f"the case ({label(cases[0])}) has a tensor of over {MOST_INPUT_ELEMENTS:,} elements, which is more than a "
        "trace takes: choose a smaller one"
    )
