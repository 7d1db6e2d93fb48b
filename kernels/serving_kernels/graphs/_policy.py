"""Decide whether each phase, prefill or decode, runs in CUDA graphs."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping

from ..runtime import arguments as check
from ._sizes import PHASES


@dataclasses.dataclass(frozen=True)
class GraphPolicy:
    """Says whether prefill and decode run in CUDA graphs. True and False always win; None leaves it to the back end.

    A back end that must take a slower path under capture declares so in an attribute, with a reason for each
    affected phase: `capture_fallbacks = {"prefill": "it must compute every expert"}`.
    """

    prefill: bool | None = None
    decode: bool | None = None
    # (phase, reason) pairs, or None until resolved. They are stored apart, so a default is never taken for a choice.
    _fallbacks: tuple[tuple[str, str], ...] | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for phase in PHASES:
            choice = getattr(self, phase)
            if choice is not None and not isinstance(choice, bool):
                raise TypeError(f"{phase} is {choice!r} but must be True, False or None")

    def resolve(self, backend: object, *others: object) -> "GraphPolicy":
        """Return this policy resolved for the back ends that will run. It warns once if they turn a phase off."""
        fallbacks = tuple(pair for each in (backend, *others) for pair in _declared_fallbacks(each))
        known = self._fallbacks or ()
        if unreported := [pair for pair in fallbacks if getattr(self, pair[0]) is None and pair not in known]:
            warnings.warn(_explanation(unreported), stacklevel=2)
        return dataclasses.replace(self, _fallbacks=fallbacks)

    def enabled(self, phase: str) -> bool:
        """Return whether `phase` runs in graphs. For a phase left as None, this raises until `resolve` is applied."""
        check.one_of("phase", phase, PHASES)
        if (choice := getattr(self, phase)) is not None:
            return choice
        if self._fallbacks is None:
            raise RuntimeError(f"{phase} graphs depend on the back end: use the policy that resolve(backend) returns")
        return phase not in dict(self._fallbacks)


def _declared_fallbacks(backend: object) -> Iterator[tuple[str, str]]:
    if backend is None or isinstance(backend, (str, list, tuple, set, Mapping)):
        raise TypeError(f"backend is {backend!r} but must be the back end itself, once it has been chosen")
    name = getattr(backend, "__name__", type(backend).__name__)
    fallbacks = getattr(backend, "capture_fallbacks", {})
    if not isinstance(fallbacks, Mapping):
        raise TypeError(f"{name}.capture_fallbacks is {fallbacks!r} but must be a dict of phases and reasons")
    for phase, reason in fallbacks.items():
        check.one_of(f"a phase in {name}.capture_fallbacks", phase, PHASES)
        if not isinstance(reason, str) or not reason.strip():
            raise ValueError(f"{name}.capture_fallbacks[{phase!r}] is {reason!r} but must give the reason")
        yield phase, f"{name} takes a slower path under capture: {reason.rstrip('.')}."


def _explanation(fallbacks: list[tuple[str, str]]) -> str:
    phases = [phase for phase in PHASES if phase in dict(fallbacks)]
    reasons = " ".join(dict.fromkeys(reason for _, reason in fallbacks))
    override = ", ".join(f"{phase}=True" for phase in phases)
    return f"CUDA graphs are off for {' and '.join(phases)}. {reasons} To turn them on, use GraphPolicy({override})."
