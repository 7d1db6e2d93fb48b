"""What a random op's result may be: the distribution that it is drawn from, and how many draws a check takes."""

import torch

from serving_kernels.tooling import cdiv

from ..declaring import Inputs, Op
from ._frequencies import FALSE_ALARM_RATE, implausibility
from ._mismatch import Mismatch

# For each place that a launcher runs in: the draws to aim for, the most calls, and the most probabilities to draw from.
_BUDGETS = {"gpu": (16384, 1024, 2**32), "cpu": (2048, 256, 2**20), "interpreter": (2048, 4, 2**20)}
_SUM_TOLERANCE = 0.01  # enough for probabilities in bf16


class Distribution:
    """The distribution of each element of a random op's result. `returned` is what the reference returned."""

    def __init__(self, op: Op, inputs: Inputs, returned: dict[str, torch.Tensor]) -> None:
        assert op.distribution is not None
        if len(returned) != 1 or next(iter(returned.values())).is_floating_point():
            found = ", ".join(str(tensor.dtype) for tensor in returned.values()) or "nothing"
            raise ValueError(f"{op.name} has a distribution, so it must return one integer tensor, but returns {found}")
        ((self.name, result),) = returned.items()
        given, subject = op.distribution(**inputs), f"the distribution of {op.name}"
        given, uncertain = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if not isinstance(given, torch.Tensor):
            raise TypeError(f"{subject} returned {type(given).__name__} but must return a tensor of probabilities")
        if not given.dim() or given.shape[:-1].numel() != result.numel():
            needed = f"a row of probabilities for each of the {result.numel()} elements of {self.name}"
            raise ValueError(f"{subject} has shape {list(given.shape)} but needs {needed}")
        rows = given.detach().double().reshape(result.numel(), given.shape[-1])
        sums = rows.sum(1, keepdim=True)
        if not ((rows >= 0).all() and ((sums == 0) | ((sums - 1).abs() <= _SUM_TOLERANCE)).all()):
            raise ValueError(f"{subject} must return probabilities: none negative or NaN, and each row's sum 1 or 0")
        self._probabilities = rows / sums.where(sums > 0, 1)
        self._is_certain = torch.ones_like(sums, dtype=torch.bool)
        if uncertain is not None:
            if not isinstance(uncertain, torch.Tensor) or uncertain.numel() != len(rows):
                raise ValueError(f"the second result of {subject} must be a mask of its {len(rows)} rows")
            self._is_certain = ~uncertain.bool().reshape(-1, 1)

    def calls(self, interpreted: bool) -> int:
        """How many times to call a launcher for the test of its frequencies."""
        if not (size := self._probabilities.numel()):
            return 0
        place = "interpreter" if interpreted else "gpu" if self._probabilities.is_cuda else "cpu"
        draws, calls, work = _BUDGETS[place]
        return min(cdiv(draws, len(self._probabilities)), calls, cdiv(work, size))

    def verify_support(self, *results: torch.Tensor) -> None:
        """Raise unless every draw has a probability above 0. A row that has no such outcome must give -1."""
        draws, outcomes = _as_columns(results), self._probabilities.shape[1]
        is_empty = ~self._probabilities.any(1, keepdim=True)
        is_right = is_empty & (draws == -1)
        if outcomes:
            inside = draws.clamp(0, outcomes - 1)
            is_right |= (draws == inside) & (self._probabilities.gather(1, inside) > 0)
        if is_right.all():
            return
        row, call = (~is_right).nonzero()[0].tolist()
        possible = int(self._probabilities[row].count_nonzero())
        needed = (
            f"one of the {possible} outcomes whose probability is above 0" if possible else "-1, as none can be drawn"
        )
        raise Mismatch(
            f"{self.name}[{row}] is {int(draws[row, call])} but should be {needed}; "
            f"{int((~is_right).sum())} of {draws.numel()} draws are impossible",
            output=self.name,
            index=tuple(map(int, torch.unravel_index(torch.tensor(row), results[0].shape))),
        )

    def verify_frequencies(self, *results: torch.Tensor) -> None:
        """Raise unless the results of calls with different seeds look like independent draws."""
        self.verify_support(*results)
        tested = self._probabilities * self._is_certain  # a row of zeros is left out
        if problem := implausibility(self.name, _as_columns(results), tested):
            chance = f"A right sampler fails this test at most once in {1 / FALSE_ALARM_RATE:,.0f} checks"
            raise Mismatch(f"{problem}. {chance}", output=self.name)


def _as_columns(results: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.stack([result.flatten() for result in results], 1).long()
