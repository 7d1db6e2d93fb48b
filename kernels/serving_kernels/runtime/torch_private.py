"""Every use of torch's private API, kept together so that a new torch release can break only this file."""

import operator
from collections.abc import Iterable

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map_only, tree_structure

# The public equivalents of these three take microseconds per call. A CPU build of torch lacks the first two.
current_stream_handle = getattr(torch._C, "_cuda_getCurrentRawStream", torch.cuda.current_stream)
current_device_index = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
increment_versions = torch._C._increment_version

version_counter = operator.attrgetter("_version")
has_storage = torch._C._has_storage
dispatch_mode_count = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _disable_current_modes
copy_each = torch._foreach_copy_
scaled_product, int8_product = torch.ops.aten._scaled_mm, torch.ops.aten._int_mm
spin_gpu = torch.cuda._sleep  # takes a number of clock cycles

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


class LightDispatchMode(TorchDispatchMode):
    """A TorchDispatchMode that skips the import of Dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_tracing(values: Iterable[object]) -> bool:
    """Whether a call with these arguments is being traced by something that sees torch ops but not kernel launches."""
    if torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return True
    if dispatch_mode_count() and any(torch._C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES):
        return True
    for value in values:
        if (kind := type(value)) is torch.Tensor:
            if torch._is_functional_tensor(value):  # type: ignore[arg-type]
                return True
        elif getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH) is not _PLAIN_DISPATCH:
            return True
    return False


def is_functional_on_cpu(value: object) -> bool:
    """Whether this is a CPU tensor as `torch.func.functionalize` wraps it."""
    return type(value) is torch.Tensor and value.is_cpu and torch._is_functional_tensor(value)


def remove_library(library: torch.library.Library) -> None:
    """Undo the library's registrations, so that its ops can be defined again."""
    library._destroy()


def import_dynamo() -> None:
    """torch otherwise does this at the first operation on a meta tensor, which then takes seconds."""
    import torch._dynamo
