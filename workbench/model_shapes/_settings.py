"""Find the language model in a Hugging Face config, and look up its settings under the keys that its type reads."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from serving_kernels.tooling import arguments as argument

from ._types import (
    DEFAULT_TEXT_TYPES,
    FLAT_TYPES,
    MODEL_TYPES,
    MOE_SWITCHES,
    REFUSED_TYPES,
    ROUTING_SPELLINGS,
    SPELLINGS,
    TEXT_TYPES,
)

_INNER_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
_EXPERT_KEY = re.compile("expert|moe|router", re.IGNORECASE)


class Settings:
    """One language model's settings. `prefix` is its place in the file, and `outer` the configs around it."""

    def __init__(self, fields: Mapping[str, Any], model_type: str, prefix: str, outer: list[Mapping[str, Any]]) -> None:
        self.fields = {key: int_if_whole(value) for key, value in _flattened(fields).items()}
        self.model_type, self.prefix, self._outer = model_type, prefix, outer
        self._keys, self.defaults = MODEL_TYPES[model_type]

    def reads(self, setting: str) -> bool:
        return not self._keys.isdisjoint(SPELLINGS[setting])

    def __getitem__(self, setting: str) -> tuple[str, Any]:
        """Return the field's name, for error messages, and its value."""
        spellings = SPELLINGS[setting]
        read = [key for key in spellings if key in self._keys]
        stated = [key for key in read if key in self.fields]
        key = next((key for key in stated if self.fields[key] is not None), (stated or read or spellings)[0])
        value = self._value(setting, key) if stated else self.defaults[setting]
        self._require_no_override(read)
        # A checkpoint's own code may use a key that transformers ignores. If they disagree, we cannot tell which holds.
        for other in spellings if setting in ROUTING_SPELLINGS else read:
            if self._value(setting, other) not in (None, value):
                conflict = f"{self.prefix}{key} is" if stated else f"{self.model_type} ignores that field, and uses"
                raise ValueError(f"{self.prefix}{other} is {self.fields[other]!r} but {conflict} {value!r}")
        return self.prefix + key, value

    def _value(self, setting: str, key: str) -> Any:
        """The field's value. Hunyuan repeats its numbers for each layer, and ERNIE-VL gives the text's size first."""
        value = self.fields.get(key)
        if not isinstance(value, (list, tuple)) or not value or setting == "layer_limits":
            return value
        is_by_modality = setting == "intermediate" and self.defaults["sized_by_modality"]
        if not is_by_modality and any(item != value[0] for item in value):
            raise ValueError(f"{self.prefix}{key} differs between layers, but a model has one value for all of them")
        return int_if_whole(value[0])

    def _require_no_override(self, keys: list[str]) -> None:
        layers = self.fields.get("per_layer_config")
        for overrides in layers.values() if isinstance(layers, Mapping) else ():
            if isinstance(overrides, Mapping) and (key := next((key for key in keys if key in overrides), None)):
                raise ValueError(f"{self.prefix}per_layer_config sets {key}, but a model has one value for all layers")

    def integer(self, setting: str, low: int, high: int = 2**31 - 1, bound: str = "") -> int:
        name, value = self[setting]
        if value is None:
            raise ValueError(f"{name} is missing or null, but this {self.model_type} model needs it")
        return argument.integer(name, value, low, high, bound)

    def number(self, setting: str) -> float | None:
        name, value = self[setting]
        return None if value is None else argument.number(name, value)

    def one_of(self, setting: str, options: tuple[Any, ...]) -> Any:
        name, value = self[setting]
        argument.one_of(name, value, options)
        return value

    def nearest(self, key: str) -> Any:
        """A field of the language model, or else of the closest config around it that has it."""
        return next((config[key] for config in [self.fields, *self._outer] if config.get(key) is not None), None)


def int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flattened(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Give dotted keys to the fields that DBRX nests."""
    flat = dict(fields)
    for key in ("ffn_config", "ffn_config.ffn_act_fn"):
        if isinstance(inner := flat.get(key), Mapping):
            flat |= {f"{key}.{name}": value for name, value in inner.items()}
        elif inner is not None:
            raise ValueError(f"{key} is {inner!r} but must be a JSON object")
    return flat


def language_model(whole: Any) -> Settings:
    if not isinstance(whole, Mapping):
        raise ValueError(f"it holds a {type(whole).__name__} but must hold a JSON object")
    config, model_type, prefix = whole, str(whole.get("model_type") or ""), ""
    outer: list[Mapping[str, Any]] = []
    while model_type not in MODEL_TYPES and model_type not in REFUSED_TYPES:
        present = [key for key in _INNER_KEYS if config.get(key) is not None]
        key = next((key for key in present if config[key]), present[0] if present else None)
        if key is None and model_type in FLAT_TYPES:
            model_type = TEXT_TYPES[model_type]
            continue
        if key is None and model_type not in TEXT_TYPES | DEFAULT_TEXT_TYPES:
            raise _unknown(whole, model_type, prefix)
        key = key or ("thinker_config" if model_type == "qwen3_omni_moe" else "text_config")
        if not isinstance(inner := config.get(key), Mapping):
            raise ValueError(f"{prefix}{key} is {inner!r} but must hold the language model of this {model_type} model")
        model_type = str(
            TEXT_TYPES.get(model_type) or inner.get("model_type") or DEFAULT_TEXT_TYPES.get(model_type, "")
        )
        outer, config, prefix = [config, *outer], inner, f"{prefix}{key}."
    if (switch := MOE_SWITCHES.get(model_type)) and not config.get(switch):
        raise ValueError(f"{prefix}{switch} is not true, so the model is dense")
    if model_type in REFUSED_TYPES:
        raise inexpressible(f"{prefix}model_type is {model_type!r}, which {REFUSED_TYPES[model_type]}")
    return Settings(config, model_type, prefix, outer)


def inexpressible(fact: str) -> ValueError:
    return ValueError(f"{fact}. topk_route cannot express that")


def _unknown(whole: Mapping[str, Any], model_type: str, prefix: str) -> ValueError:
    if not model_type:
        around = f", and {whole.get('model_type')!r} is not known" if prefix and whole.get("model_type") else ""
        return ValueError(f"{prefix}model_type is missing{around}. The routing rule depends on it")
    close = difflib.get_close_matches(model_type, [*MODEL_TYPES, *TEXT_TYPES, *DEFAULT_TEXT_TYPES], cutoff=0.8)
    if "moe" in model_type.lower() or _mentions_experts(whole):
        fault = "whose routing rule is not known"
    else:
        fault = "which is not known to have experts. No field mentions any, so it is dense or the config is incomplete"
    similar = f". Known types with a similar name: {', '.join(close)}" if close else ""
    return ValueError(f"{prefix}model_type is {model_type!r}, {fault}{similar}")


def _mentions_experts(config: Mapping[str, Any]) -> bool:
    return any(
        (_EXPERT_KEY.search(str(key)) and not str(key).startswith("_"))
        or (isinstance(value, Mapping) and key != "label2id" and _mentions_experts(value))
        for key, value in config.items()
    )
