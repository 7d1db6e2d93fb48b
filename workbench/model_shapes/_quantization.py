"""Read how the routed experts' weights are stored from a config's `quantization_config`."""

import re
from collections.abc import Mapping
from typing import Any

from serving_kernels.tooling import arguments as argument

from ._model import Quantization
from ._settings import int_if_whole

_KEY = "quantization_config"
# Formats whose name fixes the type of a weight and the block that shares a scale.
_FIXED = {
    "mxfp4": ("fp4", (1, 32)),
    "mxfp8": ("fp8", (1, 32)),
    "nvfp4": ("fp4", (1, 16)),
    "fbgemm_fp8": ("fp8", (1, -1)),
}
# The keys under which the methods list the modules that they leave unquantised.
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts")
# A pattern that ends at the routed experts, and names no particular layer.
_ALL_ROUTED_EXPERTS = re.compile(r"\D*(?<!shared_)experts[\\.*$]*")


def quantization_of(config: Any, expert_dtype: Any) -> Quantization | None:
    """`expert_dtype` is the model's own field of that name, which DeepSeek-V4 keeps outside `config`."""
    if not config:
        return None
    config = _mapping(_KEY, config)
    if any(_ALL_ROUTED_EXPERTS.fullmatch(name) for key in _EXCLUSIONS for name in _names(config.get(key))):
        return None
    stated = config.get("quant_method") or "unknown"
    method = str(getattr(stated, "value", stated)).lower()  # transformers' own configs hold an enum
    if method == "fp8" and config.get("expert_dtype", expert_dtype) == "fp4":
        return Quantization("mxfp4" if config.get("scale_fmt") == "ue8m0" else "fp4", "fp4", (1, 32))
    if method == "fp8":
        return Quantization(method, "fp8", _block("weight_block_size", config.get("weight_block_size")))
    if method in ("gptq", "awq"):
        bits = config.get("bits", config.get("w_bit", 4 if method == "awq" else None))
        size = config.get("group_size", config.get("q_group_size", 128))
        dtype = None if bits is None else f"int{_integer('bits', bits)}"
        return Quantization(method, dtype, None if size is None else _group(size))
    if fixed := _FIXED.get(method) or _FIXED.get(str(config.get("quant_algo")).lower()):
        return Quantization(method, *fixed)
    if config.get("config_groups"):
        return _from_groups(method, _mapping(f"{_KEY}.config_groups", config["config_groups"]))
    return Quantization(method)


def _from_groups(method: str, groups: Mapping[str, Any]) -> Quantization:
    """compressed-tensors gives each group of modules a scheme. One that names the experts outranks one for "Linear"."""
    schemes = [scheme for scheme in groups.values() if isinstance(scheme, Mapping) and scheme.get("weights")]
    named = [scheme for scheme in schemes if any(map(_ROUTED_EXPERTS.search, _names(scheme.get("targets"))))]
    general = [scheme for scheme in schemes if "Linear" in _names(scheme.get("targets"))]
    found = {_from_scheme(method, _mapping(f"{_KEY}'s weights", scheme["weights"])) for scheme in named or general}
    return found.pop() if len(found) == 1 else Quantization(method)


def _from_scheme(method: str, weights: Mapping[str, Any]) -> Quantization:
    dtype = f"{'fp' if weights.get('type') == 'float' else 'int'}{_integer('num_bits', weights.get('num_bits', 8))}"
    if weights.get("strategy") == "block":
        return Quantization(method, dtype, _block("block_structure", weights.get("block_structure")))
    if weights.get("group_size") is not None:
        return Quantization(method, dtype, _group(weights["group_size"]))
    return Quantization(method, dtype, {"channel": (1, -1), "tensor": (-1, -1)}.get(str(weights.get("strategy"))))


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is {value!r} but must be a JSON object")
    return value


def _names(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, (list, tuple)) else []


def _integer(key: str, value: Any) -> int:
    return argument.integer(f"{_KEY}'s {key}", int_if_whole(value), 1)


def _group(size: Any) -> tuple[int, int]:
    return 1, -1 if size == -1 else _integer("group_size", size)


def _block(key: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    if isinstance(value, str) and (sizes := re.fullmatch(r"(\d+)x(\d+)", value)):
        value = [int(size) for size in sizes.groups()]
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise ValueError(f"{_KEY}'s {key} is {value!r} but must be two sizes")
    return _integer(key, value[0]), _integer(key, value[1])
