"""Match recorded arguments with an op's own, and take the missing ones from one of its cases."""

from dataclasses import dataclass

import torch

from ..common import map_tensors, tensors_in
from ..declaring import Case, Inputs, Op, label, meta_inputs
from ._parameters import Probe
from ._sample import Sample
from ._substitution import with_saved
from ._values import described, not_recorded, properties

_ADVICE = "Rename or convert the arguments with calls.map."


@dataclass(frozen=True)
class Fit:
    """The samples of one signature, the names to take from them, and the op's own case that gives the rest, if any."""

    samples: list[Sample]
    names: list[str]
    case: Case | None

    def inputs(self, op: Op, index: int) -> Inputs:
        arguments = self.samples[index % len(self.samples)].on(torch.get_default_device())
        recorded = {name: arguments[name] for name in self.names}
        return recorded if self.case is None else _merged(op, op.inputs(**self.case), recorded)


def _merged(op: Op, generated: Inputs, recorded: Inputs) -> Inputs:
    """The op's outputs adapt to the recorded sizes. A name may also be a path, such as `post.load`."""
    known, tensors = tensors_in(generated), tensors_in(recorded)
    saved = {path: tensor for path, tensor in tensors.items() if path in known}
    # A tensor inside an argument that was recorded whole is replaced below, so it need not fit.
    whole = {name: value for name, value in recorded.items() if name in generated}
    if known.keys() == (inside := tensors_in({name: generated[name] for name in whole}).keys()):
        return generated | whole
    dropped = inside - saved.keys()
    rest = map_tensors(lambda path, tensor: None if path in dropped else tensor, generated)
    return with_saved(op, rest, saved) | whole


def taken(op: Op, example: Inputs, arguments: Inputs, optional: set[str], source: str) -> Inputs:
    """The recorded arguments that the op takes. `example` is the op's own arguments, for any case."""
    known = example.keys() | tensors_in(example).keys()
    both = f"{source} have ({described(arguments)}), and {op.name} takes ({described(example)})"
    if unknown := [name for name in arguments if name not in known and name not in optional]:
        raise ValueError(f"{op.name} does not take {', '.join(unknown)}: {both}. {_ADVICE}")
    used = {name: value for name, value in arguments.items() if name in known}
    for path, kind in not_recorded(used).items():
        raise ValueError(f"{path} is a {kind}, which cannot be recorded: replace it or leave it out with calls.map")
    if not tensors_in(used):
        raise ValueError(f"{op.name} gets no recorded tensor: {both}. {_ADVICE}")
    return used


def require_fit(op: Op, probe: Probe, first: Case, case: Case, example: Inputs, recorded: Inputs) -> None:
    """`case` is `first` with the values that were read off `recorded`, and `example` has the arguments of `first`."""
    missing = [name for name in example if name not in recorded]
    try:
        generated = meta_inputs(op, case) if missing else example
    except Exception as error:
        error.add_note(f"The calls lack {', '.join(missing)}, so {op.name} had to make them for ({label(case)}).")
        raise

    def mismatch(name: str, value: object, own: object, advice: str = _ADVICE) -> ValueError:
        theirs = f"{op.name} has {described(own)} in the case ({label(case if missing else first)})"
        return ValueError(f"the recorded {name} is {described(value)}, but {theirs}. {advice}")

    for name in recorded.keys() & generated.keys():
        pair = recorded[name], generated[name]
        if len({isinstance(value, torch.Tensor) for value in pair if value is not None}) > 1:
            raise mismatch(name, *pair)
    own = tensors_in(generated)
    pairs = {path: (tensor, own[path]) for path, tensor in tensors_in(recorded).items() if path in own}
    for path, (tensor, like) in pairs.items():
        # An adopted op's example shows only one of the ranks that its launcher may take.
        if not op._is_adopted and (tensor.dim(), tensor.is_floating_point()) != (like.dim(), like.is_floating_point()):
            raise mismatch(path, tensor, like)
    if not missing:
        return
    advice = f"Choose a case that fits, with keywords or model=, or give {', '.join(missing)} with calls.map."
    variable = set().union(*(probe.changed_by(first, name) for name in first))
    for path, (tensor, like) in pairs.items():
        sizes = properties({path: tensor}).items() - properties({path: like}).items()
        if any(key in variable and isinstance(value, int) for key, value in sizes):
            raise mismatch(path, tensor, like, advice)
    try:
        _merged(op, generated, recorded)
    except ValueError:
        raise mismatch("call", recorded, generated, advice) from None
