"""A hash of a step's source that is the same with and without a GPU."""

import enum
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from serving_kernels import PostProcess
from serving_kernels.graphs import GraphPolicy, GraphRunner
from serving_kernels.runtime import CudaKernel

from ._hashes import Walk, digest
from ._op import Impl, Op

# These library types hold code or constants. Other library objects, such as a tokenizer, hold state.
_SOURCE = (
    *(types.NoneType, int, float, str, bytes, range, tuple, list, set, frozenset, dict, enum.Enum, torch.dtype),
    *(type, types.ModuleType, types.SimpleNamespace, functools.partial, staticmethod, classmethod, property),
    *(CudaKernel, GraphPolicy, Impl, Op, PostProcess),
)


def portable_fingerprint(*roots: Any) -> str:
    """Hash code and plain constants, but not tensors, devices or the state of library objects."""
    return digest(_PortableWalk(roots, exact=False).parts(roots))[:16]


class _PortableWalk(Walk):
    def parts(self, value: Any) -> Iterator[str]:
        if self._varies_by_machine(value):
            yield "data"
        else:
            yield from super().parts(value)

    def _varies_by_machine(self, value: Any) -> bool:
        if isinstance(value, str):
            return re.fullmatch(r"cpu|cuda(:\d+)?", value) is not None
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return True
        if isinstance(value, (*_SOURCE, GraphRunner, torch.nn.Module)) or inspect.isroutine(value):
            return False
        module = type(value).__module__
        return self._is_library(module) and not module.startswith("triton.") and not hasattr(value, "__wrapped__")

    def _object_parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, GraphRunner):
            yield from self.parts([value._function, value.sizes, value._copy])
        elif isinstance(value, GraphPolicy):
            yield from self.parts([value.prefill, value.decode, value._fallbacks])
        elif isinstance(value, torch.nn.Module):  # its private attributes differ between torch releases
            public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            yield from self.parts([type(value), public, dict(value.named_children())])
        else:
            yield from super()._object_parts(value)
