"""Stop an interpreted kernel before it leaves its tensors, which would corrupt the Python process."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder


class _Bounds:
    def __init__(self, kernel: str, tensors: dict[str, torch.Tensor]) -> None:
        self.kernel, self.tensors, self.enforced = kernel, tensors, True
        self.spans = {name: (t.data_ptr(), t.data_ptr() + _span(t) * t.itemsize) for name, t in tensors.items()}

    def check(self, verb: str, pointers: Any, mask: Any, program: tuple[int, ...]) -> None:
        addresses = pointers.data.astype(np.int64)
        if mask is not None:
            addresses = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool)]
        for start, end in self.spans.values():
            addresses = addresses[(addresses < start) | (addresses >= end)]
            if not addresses.size:
                return
        if self.enforced:
            address = int(addresses[0])
            name = min(self.spans, key=lambda n: min(abs(address - edge) for edge in self.spans[n]))
            tensor = self.tensors[name]
            raise IndexError(
                f"out of bounds: program {program} of {self.kernel} {verb} element "
                f"{(address - tensor.data_ptr()) // tensor.itemsize} of {name}, which spans {_span(tensor)}"
            )


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def enforce(patches: Any, kernel: str, tensors: dict[str, torch.Tensor]) -> None:
    bounds = _Bounds(kernel, tensors)

    def guard(name: str, verb: str, pointers_at: int, mask_at: int | None) -> None:
        original: Callable[..., Any] = getattr(InterpreterBuilder, name)

        def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
            bounds.check(verb, args[pointers_at], None if mask_at is None else args[mask_at], builder.grid_idx)
            return original(builder, *args, **kwargs)

        patches.set_attr(InterpreterBuilder, name, access)

    guard("create_masked_load", "loads", 0, 1)
    guard("create_masked_store", "stores", 0, 2)
    guard("create_atomic_rmw", "updates", 1, 3)
    guard("create_atomic_cas", "updates", 0, None)

    to_pointer = InterpreterBuilder.create_int_to_ptr

    def follow_address(builder: Any, *args: Any) -> Any:
        # A kernel that makes pointers from integers may reach tensors that it was not passed.
        bounds.enforced = False
        return to_pointer(builder, *args)

    patches.set_attr(InterpreterBuilder, "create_int_to_ptr", follow_address)
