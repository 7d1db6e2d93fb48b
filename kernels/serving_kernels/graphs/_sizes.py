"""The batch sizes at which to capture CUDA graphs."""

from ..runtime import arguments as check

PHASES = ("prefill", "decode")

# {size: step}: from that size on, consecutive sizes are `step` apart.
_STEPS = {
    "decode": {1: 1, 2: 2, 4: 4, 16: 8, 256: 16, 512: 32},
    "prefill": {4: 4, 32: 16, 256: 32, 512: 64, 1024: 256, 4096: 512},
}


def capture_sizes(largest: int, *, phase: str = "decode") -> list[int]:
    """Return SGLang's batch sizes to capture, ascending up to `largest`. Only decode adds `largest` if it is absent."""
    largest = check.integer("largest", largest, 1, 2**24)
    check.one_of("phase", phase, PHASES)
    steps, sizes = _STEPS[phase], []
    size = step = min(steps)
    while size <= largest:
        sizes.append(size)
        step = steps.get(size, step)
        size += step
    return [*sizes, largest] if phase == "decode" and sizes[-1] != largest else sizes
