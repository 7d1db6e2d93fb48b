"""Declare an op, with its implementations and peers."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import numbers
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from serving_kernels import runtime

from ..common import tensors_in, this_arch
from ._cases import Case, Config, completed, distinct

Function = Callable[..., Any]
Inputs = dict[str, Any]
Tolerance = float | Mapping[str, float] | None

# The default of a config parameter that `triton.autotune` chooses unless it is given.
AUTOTUNED = Ellipsis


class Unsupported(ValueError):
    """Raise this from an implementation that does not cover a case. It is reported, not counted as wrong."""


class ForeignTables(Protocol):
    """The tuned tables of a kernel that belongs to another project, which has a format of its own."""

    def incumbent(self, inputs: Inputs) -> Config: ...

    def export(self, sweep: Any, path: str | None) -> Path: ...


@dataclass(frozen=True, eq=False, repr=False)
class Impl:
    """An implementation or peer of an op. Call it like the function that it wraps; on a CPU it is interpreted."""

    op: "Op"
    name: str
    function: Function
    space: Mapping[str, Any] = field(default_factory=dict)
    where: Function | None = None
    is_peer: bool = False
    requires: str | None = None
    is_compiled: bool = False
    adapter: Function | None = None
    configs: Sequence[Config] = ()
    _tables: ForeignTables | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        on_cpu = any(t.is_cpu for t in tensors_in([args, kwargs]).values())
        with runtime.interpret() if on_cpu else contextlib.nullcontext():
            return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{'peer' if self.is_peer else 'implementation'} {self.name} of {self.op.name}>"

    @property
    def defaults(self) -> Config:
        """The default value of each swept config parameter, from the launcher's signature."""
        parameters = inspect.signature(self.function).parameters
        return {name: parameters[name].default for name in self.space if parameters[name].default is not AUTOTUNED}

    def _missing(self) -> str | None:
        """The reason why this peer cannot be imported, or None."""
        try:
            if self.requires:
                importlib.import_module(self.requires)
        except Exception as error:  # a package built for another torch or GPU fails in many ways
            if isinstance(error, ModuleNotFoundError) and f"{self.requires}.".startswith(f"{error.name}."):
                return f"{error.name} is not installed"
            return f"{self.requires} fails to import: {error!r}"
        return None

    def _launcher(self) -> Function:
        return compiled_afresh(self.function) if self.is_compiled else self.function

    def _incumbent(self, inputs: Inputs) -> Config:
        """The config that a caller gets today."""
        return self._tuned(inputs, this_arch()) if torch.cuda.is_available() or self._tables else self.defaults

    def _tuned(self, inputs: Inputs, arch: str) -> Config:
        """The defaults, overridden by the tuned table's entry for that architecture."""
        if self._tables:
            return self._tables.incumbent(inputs)
        if not (self.space and self.op.table_case):
            return self.defaults
        return self._tuned_at(self.op.table_case(**inputs), arch)

    def _tuned_at(self, table_case: Mapping[str, Any], arch: str) -> Config:
        choice = runtime.tuned_choice(self.op.name, arch, table_case, backend=self.name)
        if choice is None and getattr(self.function, "__module__", "").startswith("serving_kernels."):
            untuned = getattr(inspect.getmodule(self.function), "untuned", None)  # as a shipped op does with no table
            return self.defaults | (untuned(dict(table_case)) if untuned else {})
        return self.defaults | dict(choice.config if choice else {})

    def _check_config(self, config: Config) -> None:
        parameters = inspect.signature(self.function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if (unknown := config.keys() - parameters.keys()) and not takes_any:
            raise ValueError(f"config has {min(unknown)}, which {self.name} does not take")


def call_as_given(function: Function, positional: list[str], /, *args: Any, **kwargs: Any) -> Any:
    """The workbench passes arguments by name, but a launcher and its reference need not agree on the names."""
    args += tuple(kwargs.pop(name) for name in positional[len(args) :] if name in kwargs)
    return function(*args, **kwargs)


def compiled_afresh(function: Function) -> Function:
    """Apply `torch.compile` for one shape.

    Dynamo caches its work on the code object, and silently runs eagerly after eight shapes. A copy of the code object
    has a cache of its own.
    """
    if isinstance(function, functools.partial) and function.func is call_as_given:
        return functools.partial(call_as_given, compiled_afresh(function.args[0]), *function.args[1:])
    if not isinstance(function, types.FunctionType):
        return compiled_afresh(lambda *args, **kwargs: function(*args, **kwargs))
    # A wrapper would not do: Dynamo would look for an inlined function's globals in the worker's own __main__.
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return torch.compile(copy, dynamic=False)


@dataclass(eq=False, repr=False)
class Op:
    """An op's reference, cases and implementations. `op` creates it, and `an_op["name"]` gives an implementation."""

    name: str
    reference: Function
    inputs: Callable[..., Inputs]
    cases: list[Case]
    checks: list[Case]
    writes: tuple[str, ...]
    compare: Function | None
    rtol: Tolerance
    atol: Tolerance
    nbytes: Callable[..., int] | None
    table_case: Callable[..., dict[str, Any]] | None
    cache: str
    repeatable: bool
    impls: dict[str, Impl] = field(default_factory=dict)
    contiguous: bool | str | tuple[str, ...] = False
    scratch: tuple[str, ...] = ()
    allow_tf32: bool = False
    allow_fp8_accumulation: bool = False
    _is_adopted: bool = False
    flops: Callable[..., float] | None = None
    producer: Function | None = None
    distribution: Function | None = None
    reseed: Function | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args, **kwargs)

    def __getitem__(self, name: str) -> Impl:
        if name not in self.impls:
            raise KeyError(f"{self.name} has no implementation {name!r}; it has: {', '.join(self.impls)}")
        return self.impls[name]

    def __iter__(self) -> Iterator[Impl]:
        return iter(self.impls.values())

    def __repr__(self) -> str:
        return f"<op {self.name}: {', '.join(self.impls)}>"

    def __getstate__(self) -> dict[str, Any]:
        # A worker is sent the implementations that it needs, not every one tried in the notebook.
        return {**vars(self), "impls": {}}

    def impl(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        where: Function | None = None,
        configs: Sequence[Mapping[str, Any]] | None = None,
        **space: Any,
    ) -> Any:
        """Add the decorated launcher as an implementation, in place of any with the same name.

        The launcher takes the reference's arguments. Each keyword in `space` lists the values to sweep for one of the
        launcher's own keyword arguments, whose default is the incumbent. `where` takes any of those and of the case's
        parameters by name, and says whether to try that config. `configs` lists whole configs, as dicts, in place of
        the product of their values. Each is combined with the values of any other keyword.
        """

        def add(function: Function) -> Impl:
            impl = Impl(self, name or function.__name__, function, where=where)
            if configs is not None and "configs" in inspect.signature(function).parameters:
                impl = with_space(impl, {"configs": configs})  # the launcher's own parameter of that name
            elif configs is not None:
                impl = with_configs(impl, configs)
            self.impls[impl.name] = impl = with_space(impl, space)
            return impl

        return add if function is None else add(function)

    def peer(
        self,
        function: Function | None = None,
        /,
        *,
        name: str | None = None,
        requires: str | None = None,
        adapter: Function | None = None,
    ) -> Any:
        """Add the decorated function as a peer: a competing implementation to measure against.

        The peer is left out, with the reason, if the module `requires` cannot be imported. `adapter(peer, **arguments)`
        is for a peer with another contract, such as results in another order. It calls the peer and returns what the
        reference would. Checks use the adapter, and timing does not.
        """

        def add(function: Function) -> Impl:
            impl = Impl(self, name or function.__name__, function, is_peer=True, requires=requires, adapter=adapter)
            self.impls[impl.name] = impl
            return impl

        return add if function is None else add(function)

    def _writes(self, path: str) -> bool:
        """Whether the tensor at this path is an output."""
        return _is_among(path, self.writes) and not self._is_scratch(path)

    def _is_scratch(self, path: str) -> bool:
        return _is_among(path, self.scratch)

    def _keeps_layout(self, path: str) -> bool:
        """Whether the tensor's layout is part of the op's contract."""
        return self.contiguous is True or (isinstance(self.contiguous, tuple) and _is_among(path, self.contiguous))


def _is_among(path: str, names: Iterable[str]) -> bool:
    return any(re.match(rf"{re.escape(name)}($|[.\[])", path) for name in names)


def with_configs(impl: Impl, configs: Sequence[Mapping[str, Any]]) -> Impl:
    if isinstance(configs, Mapping) or not configs or not all(isinstance(config, Mapping) for config in configs):
        raise TypeError(f"configs is {configs!r} but must be a list of dicts, such as [dict(BM=64, BN=64)]")
    names = dict.fromkeys(name for config in configs for name in config)
    space = {name: [c[name] for c in distinct({name: c[name]} for c in configs if name in c)] for name in names}
    return dataclasses.replace(with_space(impl, space), configs=[dict(config) for config in configs])


def with_space(impl: Impl, space: Mapping[str, Any]) -> Impl:
    parameters = inspect.signature(impl.function).parameters
    for name, values in space.items():
        if name not in parameters or parameters[name].default is inspect.Parameter.empty:
            raise ValueError(f"{name} is swept, so {impl.name} must take it as a keyword with a default")
        if isinstance(values, str) or not isinstance(values, Sized):
            raise TypeError(f"{name} is {values!r} but must be a list of values to sweep")
        if not len(values):
            raise ValueError(f"{name} has no values to sweep")
    return dataclasses.replace(impl, space={**impl.space, **space})


def op(
    *,
    inputs: Callable[..., Inputs],
    cases: Iterable[Mapping[str, Any]] = ({},),
    writes: Sequence[str] = (),
    checks: Iterable[Mapping[str, Any]] = (),
    name: str | None = None,
    compare: Function | None = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    nbytes: Callable[..., int] | None = None,
    eager: Function | None = None,
    cache: str = "cold",
    repeatable: bool = True,
    table_case: Callable[..., dict[str, Any]] | None = None,
    contiguous: bool | str | Sequence[str] = False,
    scratch: Sequence[str] = (),
    allow_tf32: bool = False,
    allow_fp8_accumulation: bool = False,
    flops: Callable[..., float] | None = None,
    producer: Function | None = None,
    distribution: Function | None = None,
    reseed: Function | None = None,
) -> Callable[[Function], Op]:
    """Declare an op. The decorated function, in plain torch, becomes its reference.

    inputs: takes a case and returns the arguments as a dict. It runs seeded, on the workbench's device.
    cases: the cases to check and time, usually a `grid`.
    writes: the arguments that are written. Whatever is returned is compared too.
    checks: edge cases, which are checked but not timed.
    compare: `(got, expected, inputs)`, raising AssertionError; the first two map output names to tensors. It may
        return NotImplemented to leave a case to the default comparison.
    rtol, atol: replace the default tolerance, which follows from the reference's arithmetic. A number applies to float
        outputs and to 8-bit and 16-bit integers. A dict by output name applies to any output.
    nbytes: takes the arguments and returns the minimum number of bytes to move. By default each tensor counts once.
    eager: torch code to time, if the reference is slower than what an engineer would write.
    cache: "warm" if the op's inputs are in the L2 cache in real use, and "cold" if not. A producer's output always is.
    repeatable: False if two runs may differ in their last bits, as with atomic float adds.
    table_case: takes the arguments and returns the fields by which the op looks up its tuned table.
    contiguous: True, or the names of some arguments, if the layout that `inputs` gives them is part of the contract.
        "rows" promises only that the last dimension has stride 1.
    scratch: workspace arguments. They start as garbage, may be written, and are never compared.
    allow_tf32: accept matrix products of fp32 that run in TF32, as `tl.dot` does by default.
    allow_fp8_accumulation: accept fp8 products that stay in the tensor cores' short accumulator for over 128 terms.
    flops: takes the arguments and returns the floating-point operations that the op needs, which give its compute
        limit. By default those of the reference's matrix products, convolutions and attention are counted.
    producer: takes the arguments, and launches the kernel that writes the op's input in real use. The op is timed
        behind it. By default the op is timed behind a small kernel that touches none of its tensors.
    distribution: makes the op random. It takes the arguments, and returns the probabilities [..., outcomes] that each
        element of the integer result is drawn from. A check then tests the support and the frequencies of the draws.
        It may also return a mask of the rows in which only the support is to be tested.
    reseed: for a random op that takes its seeds as arguments. It takes the arguments, and returns a dict of those to
        replace for a new draw. It runs seeded, as `inputs` does.
    """
    functions = {"flops": flops, "producer": producer, "distribution": distribution, "reseed": reseed}
    for option, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{option} is {type(function).__name__} but must be a function of the op's arguments")
    if reseed is not None and distribution is None:
        raise ValueError("reseed is for a random op, so it needs a distribution")
    if cache not in ("cold", "warm"):
        raise ValueError(f"cache is {cache!r} but must be 'cold' or 'warm'")
    for option, names in (("writes", writes), ("scratch", scratch), ("contiguous", contiguous)):
        if isinstance(names, str) and (option, names) != ("contiguous", "rows"):
            raise TypeError(f"{option} is a string but must be a list, such as [{names!r}]")
    for option, tolerance in (("rtol", rtol), ("atol", atol)):
        for value in tolerance.values() if isinstance(tolerance, Mapping) else [tolerance]:
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(
                    f"{option} is {tolerance!r} but must be a number from 0 up, or a dict of them by output"
                )
    timed, edge_cases = _completed("cases", inputs, cases), _completed("checks", inputs, checks)
    if not timed:
        raise ValueError("cases is empty")

    def declare(reference: Function) -> Op:
        op_name = name or reference.__name__
        if not re.fullmatch(r"\w[\w.-]*", op_name):
            raise ValueError(f"name is {op_name!r} but also names files: use letters, digits, '_', '.' and '-'")
        declared = Op(
            name=op_name, reference=reference, inputs=inputs, cases=timed, checks=edge_cases, writes=tuple(writes),
            compare=compare, rtol=rtol, atol=atol, nbytes=nbytes, table_case=table_case, cache=cache,
            repeatable=repeatable, contiguous=contiguous if isinstance(contiguous, (bool, str)) else tuple(contiguous),
            scratch=tuple(scratch), allow_tf32=allow_tf32, allow_fp8_accumulation=allow_fp8_accumulation,
            flops=flops, producer=producer, distribution=distribution, reseed=reseed,
        )  # fmt: skip
        for peer, is_compiled in (("torch eager", False), ("torch.compile", True)):
            declared.impls[peer] = Impl(declared, peer, eager or reference, is_peer=True, is_compiled=is_compiled)
        return declared

    return declare


def _completed(name: str, inputs: Function, cases: Iterable[Mapping[str, Any]]) -> list[Case]:
    listed = list(cases)
    if not all(isinstance(case, Mapping) for case in listed):
        raise TypeError(f"{name} must be a list of dicts, such as wb.grid(tokens=[1, 64])")
    return distinct(completed(inputs, case) for case in listed)


def resolve(targets: Sequence[Op | Impl]) -> list[Impl]:
    """List the implementations that the targets name. An op stands for all of its own, without its peers."""
    impls: list[Impl] = []
    for target in targets:
        if not isinstance(target, (Op, Impl)):
            raise TypeError(f"got {target!r}, but need an op from @wb.op or an implementation from its @impl")
        own = [target] if isinstance(target, Impl) else [impl for impl in target if not impl.is_peer]
        if not own:
            raise ValueError(f"{target.name} has no implementation yet: add one with @{target.name}.impl")
        impls += [impl for impl in own if impl not in impls]
    if not impls:
        raise TypeError("need an op or an implementation")
    if any(impl.op is not impls[0].op for impl in impls):
        raise ValueError(f"{impls} belong to different ops; if you ran an op's cell again, run theirs again too")
    if len({impl.name for impl in impls}) < len(impls):
        raise ValueError(f"{impls} must have different names")
    return impls


def only_impl(target: Op | Impl, preferred: str | None = None) -> Impl:
    """The one implementation that the target names. If an op has several, it must have one called `preferred`."""
    first, *others = impls = resolve([target])
    if others and preferred not in first.op.impls:
        choices = ", ".join(f"{target.name}[{impl.name!r}]" for impl in impls)
        raise ValueError(f"{target.name} has {len(impls)} implementations; choose one: {choices}")
    return first.op[preferred] if others and preferred else first
