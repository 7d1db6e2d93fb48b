"""The file of recorded calls: safetensors, with the calls as JSON in its metadata. docs/real-inputs.md describes it."""

import dataclasses
import enum
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch

from serving_kernels.tooling import write_atomically

from ..common import meta_tensor, tensors_in
from ._sample import Region, Sample, byte_range, digest_of
from ._signature import Signature
from ._values import NotRecorded, fields_of, is_triton_dtype, with_fields

FORMAT, VERSION = "kernel-workbench/recorded-calls", "1"


def write(path: Path, settings: dict[str, Any], optional: set[str], signatures: list[Signature]) -> None:
    def sample_entry(sample: Sample) -> dict[str, Any]:
        return {"arguments": _encoded(sample.arguments, {}), "regions": list(map(vars, sample.regions))}

    entries = [
        vars(each) | {"arguments": _encoded(each.arguments, {}), "samples": list(map(sample_entry, each.samples))}
        for each in signatures
    ]
    document = json.dumps(settings | {"optional": sorted(optional), "signatures": entries})
    data = {key: values for each in signatures for sample in each.samples for key, values in sample.data.items()}
    write_atomically(path, safetensors.numpy.save(data, {"format": FORMAT, "version": VERSION, "calls": document}))


def _metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder but must be a safetensors file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None


def holds_calls(path: str | os.PathLike[str]) -> bool:
    """Whether a safetensors file holds recorded calls, rather than plain tensors."""
    return os.path.isfile(path) and _metadata(path).get("format") == FORMAT


def read(path: Path) -> tuple[dict[str, Any], set[str], list[Signature]]:
    if (metadata := _metadata(path)).get("format") != FORMAT:
        raise ValueError(f"{path} holds plain tensors, and not recorded calls: pass it to a command as tensors=")
    if metadata.get("version") != VERSION:
        raise ValueError(f"{path} has version {metadata.get('version')}, but this release reads version {VERSION}")
    data = safetensors.numpy.load_file(path)
    if any(digest_of(values) != digest for digest, values in data.items()):
        raise ValueError(f"{path} is damaged: its values do not match their checksums")
    try:
        document = json.loads(metadata["calls"])
        signatures = [
            Signature(
                _decoded(entry["arguments"], {}), int(entry["count"]), int(entry["captured"]),
                bool(entry["is_limited"]), [_sample(sample, data) for sample in entry["samples"]],
            )
            for entry in document["signatures"]
        ]  # fmt: skip
        settings = {name: document[name] for name in ("target", "max_bytes", "samples")}
        return settings, set(document["optional"]), signatures
    except ImportError as error:
        raise ValueError(f"{path} cannot be read yet: {error}") from None
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _sample(entry: dict[str, Any], data: dict[str, np.ndarray]) -> Sample:
    regions = tuple(Region(**region | {"paths": tuple(region["paths"])}) for region in entry["regions"])
    sample = Sample(_decoded(entry["arguments"], {}), regions, {each.digest: data[each.digest] for each in regions})
    ends = {path: each.padding + len(data[each.digest]) for each in regions for path in each.paths}
    for path, tensor in tensors_in(sample.arguments).items():
        if byte_range(tensor)[1] > ends[path]:
            raise ValueError(f"{path} reaches past the values that were saved for it")
    return sample


def _encoded(value: Any, numbers: dict[int, int]) -> Any:
    """`numbers` numbers the tensors, so that one which is passed twice is still one tensor when it is read."""
    kind = f"{type(value).__module__}:{type(value).__qualname__}"
    if isinstance(value, torch.Tensor):
        layout = {"shape": list(value.shape), "strides": value.stride(), "offset": value.storage_offset()}
        return {"tensor": numbers.setdefault(id(value), len(numbers)), **_encoded(value.dtype, numbers), **layout}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if is_triton_dtype(value):
        return {"triton_dtype": value.name}
    if isinstance(value, NotRecorded):
        return {"not_recorded": value.kind}
    if isinstance(value, enum.Enum):
        return {"enum": kind, "name": value.name}
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, dict):
        return {"dict": [[key, _encoded(item, numbers)] for key, item in value.items()]}
    if (fields := fields_of(value)) is not None:
        return {"class": kind, "fields": {name: _encoded(item, numbers) for name, item in fields.items()}}
    if isinstance(value, (list, tuple)):
        items = [_encoded(item, numbers) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def _decoded(entry: Any, tensors: dict[int, torch.Tensor]) -> Any:
    match entry:
        case {"tensor": number, "dtype": name, "shape": shape, "strides": strides, "offset": offset}:
            dtype = _decoded({"dtype": name}, tensors)
            return tensors.setdefault(number, meta_tensor(tuple(shape), tuple(strides), offset, dtype))
        case {"dtype": name} if isinstance(dtype := getattr(torch, name), torch.dtype):
            return dtype
        case {"device": name}:
            return torch.device(name)
        case {"triton_dtype": name}:
            import triton.language

            return triton.language.dtype(name)
        case {"not_recorded": kind}:
            return NotRecorded(kind)
        case {"enum": kind, "name": name}:
            return _imported_class(kind).__members__[name]
        case {"float": text}:
            return float(text)
        case {"dict": items}:
            return {key: _decoded(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(_decoded(items, tensors))
        case {"class": kind, "fields": fields}:
            return _instance(_imported_class(kind), {name: _decoded(item, tensors) for name, item in fields.items()})
        case dict():
            raise ValueError(f"{entry} is not an argument")
        case list():
            return [_decoded(item, tensors) for item in entry]
    return entry


def _imported_class(kind: str) -> Any:
    """A file must not choose what code runs, so nothing is imported for it."""
    module, _, name = kind.partition(":")
    try:
        return functools.reduce(lambda owner, part: vars(owner)[part], name.split("."), sys.modules[module])
    except KeyError:
        raise ImportError(f"an argument is a {name} from {module}: import or define that class first") from None


def _instance(kind: Any, fields: dict[str, Any]) -> Any:
    """Build a named tuple or a dataclass without calling its constructor."""
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    if list(names) != list(fields):
        raise ImportError(f"{kind.__name__} had the fields {', '.join(fields)}, but now has {', '.join(names)}")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    return with_fields(object.__new__(kind), fields)
