"""Read an op's case parameters, such as `tokens`, off recorded arguments.

An op does not declare what its parameters mean. So its `inputs` is called with another value for each one, to see which
sizes, scalars and dtypes of the arguments follow it.
"""

from collections.abc import Collection
from typing import Any

import torch

from ..common import tensors_in
from ..declaring import Case, Inputs, Op, distinct, label, meta_inputs
from ._values import properties


class Probe:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._inputs: dict[str, Inputs | None] = {}

    def generated(self, case: Case) -> Inputs | None:
        """The case's arguments as meta tensors, or None if the op does not accept that case."""
        if (key := label(case)) not in self._inputs:
            try:
                self._inputs[key] = meta_inputs(self._op, case)
            except Exception:
                self._inputs[key] = None
        return self._inputs[key]

    def _variations(self, case: Case, name: str) -> list[tuple[Any, Inputs]]:
        """Other values of one parameter, and the arguments that each gives."""
        value = case[name]
        if type(value) in (int, float):
            tried = [[2 * value or 1], [value + 1], [value - 1]]
        elif isinstance(value, torch.dtype):
            dtypes = (torch.float16, torch.float32) if value.is_floating_point else (torch.int32, torch.int64)
            tried = [[dtype] for dtype in dtypes]
        else:
            tried = [[not value]] if isinstance(value, bool) else []
        declared = distinct({name: each[name]} for each in [*self._op.cases, *self._op.checks] if name in each)
        for values in [*tried, [each[name] for each in declared]]:
            generated = [(v, self.generated(case | {name: v})) for v in values if repr(v) != repr(value)]
            if accepted := [(v, inputs) for v, inputs in generated if inputs is not None]:
                return accepted
        return []

    def changed_by(self, case: Case, name: str) -> set[str]:
        """The properties of the arguments that depend on a parameter."""
        before, changed = properties(self.generated(case) or {}), set()
        for _, inputs in self._variations(case, name):
            after = properties(inputs)
            changed |= {key for key in before.keys() | after.keys() if repr(before.get(key)) != repr(after.get(key))}
        return changed

    def read(self, case: Case, arguments: Inputs, fixed: Collection[str]) -> Case:
        """The parameters whose values the arguments show. Those in `fixed` are read only if they are shown exactly."""
        found: Case = {}
        if self.generated(case) is None:
            return found
        # A switch may add a tensor or change its rank, and so change what the other parameters mean.
        for name in case:
            if name not in fixed and type(case[name]) in (bool, str):
                options = [(case[name], self.generated(case | found) or {}), *self._variations(case | found, name)]
                distances = [_structural_distance(inputs, arguments) for _, inputs in options]
                if len(set(distances)) > 1:
                    found[name] = options[distances.index(min(distances))][0]
        case, recorded = case | found, properties(arguments)
        before = properties(self.generated(case) or {})
        for name in case:
            for value, inputs in self._variations(case, name)[:1]:
                after = properties(inputs)
                equal = [key for key in recorded if _same(before.get(key), case[name]) and _same(after.get(key), value)]
                # A scalar such as `vocab_size` is exact, where a tensor's size may include padding.
                for key in sorted(equal, key=lambda key: key not in arguments)[:1]:
                    if _kind(recorded[key]) == _kind(case[name]):
                        found[name] = recorded[key]
        return found


def _kind(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return "float dtype" if value.is_floating_point else "integer dtype"
    return "number" if type(value) in (int, float) else type(value)


def _same(a: Any, b: Any) -> bool:
    return repr(a) == repr(b)


def _structural_distance(generated: Inputs, recorded: Inputs) -> tuple[int, int]:
    """The number of recorded tensors that are not generated with their rank, and then the reverse."""
    shared = {name: value for name, value in generated.items() if name in recorded}
    theirs, ours = ({(path, t.dim()) for path, t in tensors_in(side).items()} for side in (shared, recorded))
    return len(ours - theirs), len(theirs - ours)
