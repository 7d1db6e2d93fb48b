"""Stop an interpreted kernel before it leaves its tensors, which would corrupt the Python process."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..sizes import byte_span, cdiv

# Is told of each access before it is checked: "loads", "stores" or "updates", the pointers, and which are not masked.
Watcher = Callable[[str, Any, np.ndarray], None]

# The builder's methods that make pointers from pointers.
_DERIVING = ("addptr", "splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans", "bitcast")


class OutOfBounds(IndexError):
    """Raised before the access is made."""


class Bounds:
    def __init__(self, kernel: str, tensors: dict[str, torch.Tensor]) -> None:
        self.kernel, self.tensors, self.is_enforced = kernel, tensors, True
        self._spans = {n: (t.data_ptr(), t.data_ptr() + byte_span(t)) for n, t in tensors.items()}
        self._watcher: Watcher | None = None

    def nearest(self, address: int) -> str:
        return min(self._spans, key=lambda n: max(self._spans[n][0] - address, address + 1 - self._spans[n][1], 0))

    def owners(self, addresses: np.ndarray) -> dict[str, np.ndarray]:
        """For each tensor that holds some of the addresses, which."""
        found, left = {}, np.ones(addresses.shape, bool)
        for name, (start, end) in self._spans.items():
            if (held := left & (addresses >= start) & (addresses < end)).any():
                found[name], left = held, left & ~held
        return found

    def _check(self, verb: str, pointers: Any, mask: Any, program: tuple[int, ...]) -> None:
        shape, origin = pointers.data.shape, getattr(pointers, "origin", None)
        active = np.ones(shape, bool) if mask is None else np.broadcast_to(mask.data, shape).astype(bool)
        if self._watcher is not None:
            self._watcher(verb, pointers, active)
        addresses = pointers.data.astype(np.int64)[active]
        width = cdiv(pointers.get_element_ty().primitive_bitwidth, 8)
        for start, end in self._spans.values() if origin is None else [self._spans[origin]]:
            addresses = addresses[(addresses < start) | (addresses + width > end)]
            if not addresses.size:
                return
        if self.is_enforced or origin is not None:
            name = origin or self.nearest(int(addresses[0]))
            first, (start, end) = int(addresses[0]), self._spans[name]
            element = ((first if first < start else max(first, end)) - start) // self.tensors[name].itemsize
            raise OutOfBounds(
                f"out of bounds: program {program} of {self.kernel} {verb} element {element} of {name}, "
                f"which spans {(end - start) // self.tensors[name].itemsize}"
            )

    def enforce(self, patches: Any) -> None:
        def guard(name: str, verb: str, pointers_at: int, mask_at: int | None) -> None:
            original: Callable[..., Any] = getattr(InterpreterBuilder, name)

            def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
                self._check(verb, args[pointers_at], None if mask_at is None else args[mask_at], builder.grid_idx)
                return original(builder, *args, **kwargs)

            patches.set_attr(InterpreterBuilder, name, access)

        guard("create_masked_load", "loads", 0, 1)
        guard("create_masked_store", "stores", 0, 2)
        guard("create_atomic_rmw", "updates", 1, 3)
        guard("create_atomic_cas", "updates", 0, None)

        to_pointer = InterpreterBuilder.create_int_to_ptr

        def follow_address(builder: Any, *args: Any) -> Any:
            # A kernel that makes pointers from integers may reach tensors that it was not passed.
            self.is_enforced = False
            return to_pointer(builder, *args)

        patches.set_attr(InterpreterBuilder, "create_int_to_ptr", follow_address)

    def watch(self, patches: Any, watcher: Watcher, arguments: dict[str, Any]) -> None:
        """Also has each pointer carry the `origin` of its argument, which then is all that it may reach."""
        self._watcher = watcher
        for name, handle in arguments.items():
            handle.origin = name

        def deriving(original: Callable[..., Any]) -> Callable[..., Any]:
            def derive(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                source = next((arg for arg in args if isinstance(arg, TensorHandle)), None)
                if origin := getattr(source, "origin", None):
                    result.origin = origin
                return result

            return derive

        for name in _DERIVING:
            patches.set_attr(
                InterpreterBuilder, f"create_{name}", deriving(getattr(InterpreterBuilder, f"create_{name}"))
            )
