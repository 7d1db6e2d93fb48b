"""The batch sizes that are worth a graph."""

from ..runtime import arguments as check

PHASES = ("prefill", "decode")

# From each of these sizes on, the next lies that much higher.
_STEPS = {
    "decode": {1: 1, 2: 2, 4: 4, 16: 8, 256: 16, 512: 32},
    "prefill": {4: 4, 32: 16, 256: 32, 512: 64, 1024: 256, 4096: 512},
}


def capture_sizes(largest: int, *, phase: str = "decode") -> list[int]:
    """SGLang's sizes up to `largest` tokens, ascending. As there, decode adds `largest` itself and prefill does not."""
    largest = check.integer("largest", largest, 1, 2**24)
    check.one_of("phase", phase, PHASES)
    steps, sizes = _STEPS[phase], []
    size = step = min(steps)
    while size <= largest:
        sizes.append(size)
        step = steps.get(size, step)
        size += step
    return [*sizes, largest] if phase == "decode" and sizes[-1] != largest else sizes
