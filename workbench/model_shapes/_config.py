"""Read a model's shapes from a Hugging Face config.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serving_kernels.tooling import MAX_EXPERTS, SCORINGS, Rule, max_top_k
from serving_kernels.tooling import arguments as argument

from ._presets import Model
from ._types import DEFAULT_TEXT_TYPES, MODEL_TYPES, SPELLINGS, TEXT_TYPES


def read_model(config: str | os.PathLike[str] | Mapping[str, Any]) -> Model:
    """Read a model's shapes from a Hugging Face config.json. `config` is the file, its folder, or its contents.

    Fields mean what they mean to transformers, and omitted ones take its defaults. A dense model, an unknown
    `model_type` or a routing rule that `topk_route` lacks raises ValueError.
    """
    if not isinstance(config, (str, os.PathLike, Mapping)):
        raise TypeError(f"config is {type(config).__name__} but must be a path, or a dict such as config.to_dict()")
    path = None if isinstance(config, Mapping) else Path(config).expanduser()
    if path and path.is_dir():
        path /= "config.json"
    try:
        return _model(_language_model(config if path is None else _load(path)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path or 'config'}: {error}") from None


def _load(path: Path) -> Any:
    try:
        # The checkpoint's weights are in the same folder, and are easy to pass by mistake.
        if path.stat().st_size > 2**26:
            raise ValueError("it is too large to be a config.json")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON: {error}") from None


class _Settings:
    """One config's settings, under whichever keys its model type reads."""

    def __init__(self, fields: Mapping[str, Any], model_type: str, prefix: str) -> None:
        self.fields = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()}
        self.model_type, self.prefix = model_type, prefix
        self._keys, self._defaults = MODEL_TYPES[model_type]

    def reads(self, setting: str) -> bool:
        return not self._keys.isdisjoint(SPELLINGS[setting])

    def __getitem__(self, setting: str) -> tuple[str, Any]:
        """Return the field's name, for error messages, and its value."""
        spellings = SPELLINGS[setting]
        read = [key for key in spellings if key in self._keys]
        stated = [key for key in read if key in self.fields]
        key = next((key for key in stated if self.fields[key] is not None), (stated or read or spellings)[0])
        value = self.fields[key] if stated else self._defaults[setting]
        # A checkpoint's own code may use a key that transformers ignores. If they disagree, we cannot tell which holds.
        for other in spellings:
            if self.fields.get(other) not in (None, value):
                conflict = f"{self.prefix}{key} is" if stated else f"{self.model_type} ignores that field, and uses"
                raise ValueError(f"{self.prefix}{other} is {self.fields[other]!r} but {conflict} {value!r}")
        return self.prefix + key, value

    def integer(self, setting: str, low: int, high: int = 2**31 - 1, bound: str = "") -> int:
        name, value = self[setting]
        if value is None:
            raise ValueError(f"{name} is missing or null, but this {self.model_type} model needs it")
        return argument.integer(name, value, low, high, bound)

    def one_of(self, setting: str, options: tuple[Any, ...]) -> Any:
        name, value = self[setting]
        argument.one_of(name, value, options)
        return value


def _language_model(config: Any) -> _Settings:
    if not isinstance(config, Mapping):
        raise ValueError(f"it holds a {type(config).__name__} but must hold a JSON object")
    model_type, prefix = config.get("model_type"), ""
    outer = str(model_type)
    if outer not in MODEL_TYPES and (config.get("text_config") or outer in TEXT_TYPES | DEFAULT_TEXT_TYPES):
        config, prefix = config.get("text_config"), "text_config."
        if not isinstance(config, Mapping):
            raise ValueError(f"text_config is {config!r} but must hold the language model of this {outer} model")
        model_type = TEXT_TYPES.get(outer) or config.get("model_type") or DEFAULT_TEXT_TYPES.get(outer)
    if not model_type:
        raise ValueError(f"{prefix}model_type is missing, and the routing rule depends on it")
    if str(model_type) not in MODEL_TYPES:
        has_experts = any("expert" in str(key) and value for key, value in config.items())
        fault = "whose routing rule is not known" if has_experts else "and no field gives it experts, so it looks dense"
        known = ", ".join(sorted(MODEL_TYPES | TEXT_TYPES | DEFAULT_TEXT_TYPES))
        raise ValueError(f"{prefix}model_type is {model_type!r}, {fault}. The known types are: {known}")
    return _Settings(config, model_type, prefix)


def _model(settings: _Settings) -> Model:
    _require_routed_layers(settings)
    experts = settings.integer("experts", 1, MAX_EXPERTS, "the most that is supported")
    groups, top_groups = _groups(settings, experts)
    rule = Rule(
        settings.integer("top_k", 1, *max_top_k(experts, groups, top_groups)),
        settings.one_of("scoring", SCORINGS),
        groups,
        top_groups,
        bool(settings.one_of("renormalize", (True, False, None))),
        argument.number(*settings["scale"]),
    )
    shared = 0 if settings["shared"][1] is None else settings.integer("shared", 0)
    hidden = settings.integer("hidden" if settings["latent"][1] is None else "latent", 1)
    return Model(experts, settings["biased"][1], rule, shared, hidden, settings.integer("vocab", 1))


def _groups(settings: _Settings, experts: int) -> tuple[int, int]:
    """Return `groups` and `top_groups`. Keeping every group is the same as having no groups, so that gives (1, 1)."""
    _, method = settings["method"]
    if settings.reads("method"):
        settings.one_of("method", ("greedy", "group_limited_greedy"))
        if method == "greedy":
            return 1, 1
    if not settings.reads("groups") and settings.fields.get("n_group") == settings.fields.get("topk_group"):
        return 1, 1
    groups = settings.integer("groups", 1, experts, "the number of experts")
    if experts % groups:
        raise ValueError(f"{settings['groups'][0]} is {groups}, which does not divide {experts} experts")
    top_groups = settings.integer("top_groups", 1, groups, "the number of groups")
    return (1, 1) if top_groups == groups else (groups, top_groups)


def _require_routed_layers(settings: _Settings) -> None:
    name, experts = settings["experts"]
    if experts in (0, None):
        raise ValueError(f"{name} is {experts}, so the model is dense")
    for key, value in settings.fields.items():
        if _leaves_no_router(key, value, settings.fields.get("num_hidden_layers")):
            raise ValueError(f"{settings.prefix}{key} leaves no layer with a router, so the model is dense")


def _leaves_no_router(key: str, value: Any, layers: Any) -> bool:
    match key, value, layers:
        case "hybrid_override_pattern", str(), _:
            return "E" not in value
        case "layers_block_type" | "mlp_layer_types", list(), _:
            return "moe" not in value and "sparse" not in value
        case "moe_layers", list(), _:
            return not value
        case "moe_layer_freq", list(), _:
            return not any(value)
        case "mlp_only_layers", list(), int():
            return all(layer in value for layer in range(layers))
        case "first_k_dense_replace", int(), int():
            return value >= layers
        case "decoder_sparse_step" | "interleave_moe_layer_step", int(), int():
            return value > layers
    return False
