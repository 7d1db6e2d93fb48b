"""Stop an interpreted kernel before it accesses memory outside its tensors, which would corrupt the Python process."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..sizes import byte_span, cdiv

# Called before each access is checked, with "loads", "stores" or "updates", the pointers and the mask.
Watcher = Callable[[str, Any, np.ndarray], None]

# The builder's `create_*` methods that derive pointers from other pointers.
_DERIVING = ("addptr", "splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans", "bitcast")


class OutOfBounds(IndexError):
    """An interpreted kernel tried to access memory outside its tensors. The access was not made."""


class Bounds:
    def __init__(self, kernel: str, tensors: dict[str, torch.Tensor]) -> None:
        self.kernel, self.tensors, self.is_enforced = kernel, tensors, True
        self._spans = {n: (t.data_ptr(), t.data_ptr() + byte_span(t)) for n, t in tensors.items()}
        self._watcher: Watcher | None = None
        # A pointer may reach its own tensor, and any other argument that is a view of the same memory.
        storages = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
        self._reachable = {n: [self._spans[m] for m in tensors if storages[m] == storages[n]] for n in tensors}

    def nearest(self, address: int) -> str:
        return min(self._spans, key=lambda n: max(self._spans[n][0] - address, address + 1 - self._spans[n][1], 0))

    def owners(self, addresses: np.ndarray) -> dict[str, np.ndarray]:
        """Map the name of each tensor that holds some of the addresses to a mask of those addresses."""
        found, remaining = {}, np.ones(addresses.shape, bool)
        for name, (start, end) in self._spans.items():
            if (held := remaining & (addresses >= start) & (addresses < end)).any():
                found[name], remaining = held, remaining & ~held
        return found

    def _check(self, action: str, pointers: Any, mask: Any, program: tuple[int, ...]) -> None:
        shape, origin = pointers.data.shape, getattr(pointers, "origin", None)
        active = np.ones(shape, bool) if mask is None else np.broadcast_to(mask.data, shape).astype(bool)
        if self._watcher is not None:
            self._watcher(action, pointers, active)
        addresses = pointers.data.astype(np.int64)[active]
        width = cdiv(pointers.get_element_ty().primitive_bitwidth, 8)
        for start, end in self._spans.values() if origin is None else self._reachable[origin]:
            addresses = addresses[(addresses < start) | (addresses + width > end)]
            if not addresses.size:
                return
        if self.is_enforced or origin is not None:
            name = origin or self.nearest(int(addresses[0]))
            first, (start, end) = int(addresses[0]), self._spans[name]
            element = ((first if first < start else max(first, end)) - start) // self.tensors[name].itemsize
            raise OutOfBounds(
                f"out of bounds: program {program} of {self.kernel} {action} element {element} of {name}, "
                f"which spans {(end - start) // self.tensors[name].itemsize}"
            )

    def enforce(self, patches: Any) -> None:
        def guard(name: str, action: str, pointers_at: int, mask_at: int | None) -> None:
            original: Callable[..., Any] = getattr(InterpreterBuilder, name)

            def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
                self._check(action, args[pointers_at], None if mask_at is None else args[mask_at], builder.grid_idx)
                return original(builder, *args, **kwargs)

            patches.set_attr(InterpreterBuilder, name, access)

        guard("create_masked_load", "loads", 0, 1)
        guard("create_masked_store", "stores", 0, 2)
        guard("create_atomic_rmw", "updates", 1, 3)
        guard("create_atomic_cas", "updates", 0, None)

        to_pointer = InterpreterBuilder.create_int_to_ptr

        def int_to_ptr(builder: Any, *args: Any) -> Any:
            # A kernel that makes pointers from integers may reach tensors that it was not passed.
            self.is_enforced = False
            return to_pointer(builder, *args)

        patches.set_attr(InterpreterBuilder, "create_int_to_ptr", int_to_ptr)

    def track(self, patches: Any, arguments: dict[str, Any], watcher: Watcher | None) -> None:
        """Tag each pointer with the `origin` tensor that it was computed from, and report accesses to `watcher`."""
        self._watcher = watcher
        if watcher is not None:  # a trace shows each access as a place in its own tensor
            self._reachable = {name: [span] for name, span in self._spans.items()}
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

        for method in (f"create_{name}" for name in _DERIVING):
            patches.set_attr(InterpreterBuilder, method, deriving(getattr(InterpreterBuilder, method)))
