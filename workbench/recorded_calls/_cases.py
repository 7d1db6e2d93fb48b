"""Derive an op whose cases are the recorded signatures, and whose inputs are the recorded values."""

import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..common import group_by
from ..declaring import Case, Inputs, Op, grid, label, meta_inputs, parameters_of, plain
from ._calls import Calls
from ._fitting import Fit, require_fit, taken
from ._parameters import Probe
from ._public_ops import as_launcher_calls
from ._sample import nbytes
from ._values import properties, strides

# The case parameter that holds the start of the recording's hash. It keeps results on different data apart.
_RECORDED = "recorded"

# Takes recorded arguments and one value for each keyword, and returns the op's own case to start from.
FirstCase = Callable[[Inputs, Case], Case]


class _Fits:
    """The fit of each case, by its label. Source hashes read the `repr`, and so never the values themselves."""

    def __init__(self, digest: str, cases: list[Case], fits: list[Fit]) -> None:
        self.digest, self.by_case = digest, {_key(case): fit for case, fit in zip(cases, fits, strict=True)}

    def __repr__(self) -> str:
        return repr((self.digest, [(key, fit.names, fit.case) for key, fit in self.by_case.items()]))


def _key(case: Case) -> str:
    return label(dict(sorted(case.items())))


def _inputs(op: Op, _own_inputs: Any, fits: _Fits, /, **case: Any) -> Inputs:
    """The op's own inputs function is passed only so that source hashes cover it."""
    if _RECORDED not in case:
        return op.inputs(**case)  # one of the op's edge cases
    index = case.pop("sample", torch.initial_seed())
    if (fit := fits.by_case.get(_key(case))) is None:
        raise ValueError(f"no recorded call has ({label(case)}); there are: {'; '.join(fits.by_case)}")
    return fit.inputs(op, index)


def is_recorded(op: Op) -> bool:
    return getattr(op.inputs, "func", None) is _inputs


def each_sample(op: Op) -> list[Case]:
    """A case for each sample of a recorded op. Without `sample`, the seed chooses one."""
    fits: _Fits = op.inputs.args[2]  # type: ignore[attr-defined]
    return [case | {"sample": i} for case in op.cases for i in range(len(fits.by_case[_key(case)].samples))]


def declared_case(op: Op, case: Mapping[str, Any]) -> Case:
    """A recorded case in the parameters that the op declares, as tuned tables need it. Other cases are unchanged."""
    while is_recorded(op):
        op = op.inputs.args[0]  # type: ignore[attr-defined]
    own = parameters_of(op.cases)
    if _RECORDED not in case or _RECORDED in own:
        return dict(case)
    # An adopted op declares no parameter, so only the sizes of its calls tell its entries apart.
    return {name: value for name, value in case.items() if name in own or (not own and name != _RECORDED)}


def on_calls(op: Op, calls: Calls, wanted: Mapping[str, Any], first_case: FirstCase) -> Op:
    """Derive the op, without implementations.

    `wanted` has values of the op's own parameters. One that the calls show selects among them, and any other sets up
    the arguments that they lack.
    """
    if _RECORDED in parameters_of(op.cases) and not is_recorded(op):
        raise ValueError(
            f"{op.name} has a case parameter named {_RECORDED}, a name that recorded calls need: rename it"
        )
    calls._require_values()
    calls, probe = as_launcher_calls(calls, op), Probe(op)
    if any(not signature.samples for signature in calls._signatures.values()):
        warnings.warn(f"Signatures without values are left out. {' '.join(calls._losses())}", stacklevel=4)
    cases, fits, seen = [], [], []
    kept = [signature.samples for signature in calls._signatures.values() if signature.samples]
    for samples in sorted(kept, key=lambda samples: nbytes(samples[:1])):
        for values in grid(**wanted):
            arguments = samples[0].arguments
            first = first_case(arguments, values)
            own = probe.generated(first) or meta_inputs(op, first)
            recorded = taken(op, own, arguments, calls._optional, f"the calls of {calls._target}")
            seen.append(shown := probe.read(first, recorded, fixed=values))
            if any(plain(shown).get(name, value) != value for name, value in plain(values).items()):
                continue
            first |= {name: value for name, value in shown.items() if type(first[name]) in (bool, str)}
            own, case = probe.generated(first) or own, first | shown
            require_fit(op, probe, first, case, own, recorded)
            missing = {name: value for name, value in own.items() if name not in recorded}
            relevant = {*shown, *values, *_still_in_use(op, probe, first, missing)}
            cases.append({name: value for name, value in case.items() if name in relevant and name != _RECORDED})
            fits.append(Fit(samples, list(recorded), case if missing else None))
    if not cases:
        have = dict.fromkeys(label({name: each[name] for name in wanted if name in each}) for each in seen)
        raise ValueError(f"no recorded call has {label(wanted)}; there are: {'; '.join(have)}")
    digest = calls._digest()
    cases = [case | {_RECORDED: digest[:8]} for case in _told_apart(cases, fits)]
    inputs = functools.partial(_inputs, op, op.inputs, _Fits(digest, cases, fits))
    return dataclasses.replace(op, inputs=inputs, cases=cases, impls={})


def _still_in_use(op: Op, probe: Probe, first: Case, missing: Inputs) -> Iterator[str]:
    """The parameters to show although the calls do not give them. Others, like `routing="even"`, would mislead."""
    constraints = [p for impl in op if impl.where for p in inspect.signature(impl.where).parameters.values()]
    # Without `table_case`, a tuned table is looked up by the whole case.
    needs_all = not (op.table_case or is_recorded(op)) or any(p.kind is p.VAR_KEYWORD for p in constraints)
    for name in first:
        if needs_all or name in {p.name for p in constraints} or probe.changed_by(first, name) & {*properties(missing)}:
            yield name


def _told_apart(cases: list[Case], fits: list[Fit]) -> list[Case]:
    """While two cases are equal, add a size, scalar, dtype or stride in which their calls differ."""
    recorded = [{name: fit.samples[0].arguments[name] for name in fit.names} for fit in fits]
    facts = [properties(each) | strides(each) | {"signature": number} for number, each in enumerate(recorded)]
    for key in sorted(dict.fromkeys(key for each in facts for key in each), key=lambda key: key == "signature"):
        name = "batch" if key.endswith("_dim0") and not cases[0] else re.sub(r"\W+", "_", key)
        name = f"recorded_{name}" if name in (*cases[0], _RECORDED, "sample", "model", "tensors") else name
        extended = [case | {name: each.get(key)} for case, each in zip(cases, facts, strict=True)]
        if len(group_by(extended, _key)) > len(group_by(cases, _key)):
            cases = extended
    return cases
