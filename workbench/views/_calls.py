"""The page of recorded calls."""

from ..common import handles
from ..recorded_calls import Calls, Signature, described, not_recorded
from ._page import Page, count

_MAX_ROWS = 20


def _size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def _kept(signature: Signature) -> str:
    reason = " (memory limit)" if signature.is_limited else " (graph capture)" if signature.captured else ""
    return f"{len(signature.samples)}{reason}"


@handles("page", Calls)
def page(calls: Calls) -> Page:
    signatures = sorted(calls._signatures.values(), key=lambda signature: -signature.count)
    if not signatures:
        return Page(f"No calls of {calls._target}", [*calls._losses()])
    rows = [{"calls": str(s.count), "samples": _kept(s), "arguments": described(s.arguments)} for s in signatures]
    lost = {path: kind for signature in signatures for path, kind in not_recorded(signature.arguments).items()}
    return Page(
        f"{count(calls.count, 'call')} of {calls._target}: {count(len(rows), 'signature')}, "
        f"{count(len(calls), 'sample')} kept",
        [
            *calls._losses(),
            rows[:_MAX_ROWS],
            f"And {count(len(rows) - _MAX_ROWS, 'rarer signature')}." if rows[_MAX_ROWS:] else "",
            f"Not recorded: {', '.join(f'{path} ({kind})' for path, kind in lost.items())}." if lost else "",
            f"The samples take {_size(calls.nbytes)}, and the limit is {_size(calls._max_bytes)}.",
        ],
    )
