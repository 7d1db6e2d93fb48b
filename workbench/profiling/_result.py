"""The result of a profile."""

from dataclasses import dataclass, field
from typing import Any

from ..common import Machine, Savable
from ._counters import Counters
from ._diagnosis import diagnose


@dataclass(frozen=True, repr=False)
class Profile(Savable):
    """The result of `profile`: the counters of each kernel that one call launched.

    `source` is the hash of the implementation and its inputs. `recorded` is True for a profile from an earlier run on a
    GPU. With neither a GPU nor a recording, `kernels` is empty.
    """

    op: str
    impl: str
    machine: Machine
    case: dict[str, Any]
    config: dict[str, Any]
    cache: str
    source: str
    kernels: list[Counters] = field(default_factory=list)
    recorded: bool = False

    @property
    def bound(self) -> str:
        """What bounds the longest kernel, such as "memory bandwidth" or "bank conflicts". It is "" if nothing ran."""
        return diagnose(self._longest).bound if self.kernels else ""

    @property
    def verdict(self) -> str:
        """One sentence that says what bounds the longest kernel, and what to do about it."""
        return sentence_on(self._longest) if self.kernels else ""

    @property
    def _longest(self) -> Counters:
        return max(self.kernels, key=lambda kernel: kernel.us)


def sentence_on(kernel: Counters) -> str:
    bound, reason = diagnose(kernel)
    return f"{kernel.name} is bound by {bound}: {reason}."
