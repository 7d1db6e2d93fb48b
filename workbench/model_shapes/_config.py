"""Read a model's shapes from a Hugging Face config.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serving_kernels.tooling import MAX_EXPERTS, SCORINGS, Rule, max_top_k
from serving_kernels.tooling import arguments as argument

from ._activations import activation_of
from ._model import Model
from ._quantization import quantization_of
from ._settings import Settings, inexpressible, language_model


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
        return _model(language_model(config if path is None else _load(path)))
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


def _model(settings: Settings) -> Model:
    _require_routed_layers(settings)
    experts = settings.integer("experts", 1, MAX_EXPERTS, "the most that is supported")
    return Model(
        experts,
        bool(settings.one_of("biased", (True, False))),
        _rule(settings, experts),
        _shared_experts(settings),
        settings.integer("hidden" if settings["latent"][1] is None else "latent", 1),
        settings.integer("vocab", 1),
        settings.integer("intermediate", 1),
        activation_of(settings),
        quantization_of(settings.nearest("quantization_config"), settings.nearest("expert_dtype")),
    )


def _rule(settings: Settings, experts: int) -> Rule:
    name, identities = settings["identity_experts"]
    if identities:
        raise inexpressible(f"{name} is {identities}, so the router also chooses among experts that copy their input")
    groups, top_groups = _groups(settings, experts)
    top_k = settings.integer("top_k", 1, *max_top_k(experts, groups, top_groups))
    scoring = settings.one_of("scoring", SCORINGS)
    name, scale = settings["scale"]
    if scale is None and settings.model_type == "mimo_v2_flash":
        scale = 1.0
    softcap = max(settings.number("softcap") or 0.0, 0.0)
    return Rule(
        top_k, scoring, groups, top_groups, _renormalizes(settings, scoring), argument.number(name, scale), softcap
    )


def _renormalizes(settings: Settings, scoring: str) -> bool:
    if settings.reads("norm_order"):
        name, order = settings["norm_order"]
        if order not in (None, 1):
            raise inexpressible(f"{name} is {order!r}, so the weights are divided by that norm, and not by their sum")
        return order == 1
    if scoring == "softmax" and settings.defaults["softmax_after_top_k"]:
        return True
    return bool(settings.one_of("renormalize", (True, False, None)))


def _groups(settings: Settings, experts: int) -> tuple[int, int]:
    """Return `groups` and `top_groups`. Keeping every group is the same as having no groups, so that gives (1, 1)."""
    _, method = settings["method"]
    if settings.reads("method"):
        settings.one_of("method", ("greedy", "group_limited_greedy"))
        if method == "greedy":
            return 1, 1
    elif settings.defaults["groups"] is None and settings["groups"][1] is None:
        return 1, 1
    if not settings.reads("groups") and settings.fields.get("n_group") == settings.fields.get("topk_group"):
        return 1, 1
    name, groups = settings["groups"][0], settings.integer("groups", 1, experts, "the number of experts")
    if experts % groups:
        raise ValueError(f"{name} is {groups}, which does not divide {experts} experts")
    top_groups = settings.integer("top_groups", 1, groups, "the number of groups")
    if top_groups == groups:
        return 1, 1
    if settings.defaults["groups_by_two_best"]:
        raise inexpressible(f"{name} is {groups}, and this router ranks groups by their two best scores without a bias")
    return groups, top_groups


def _shared_experts(settings: Settings) -> int:
    if settings.reads("shared_size"):
        return min(settings.integer("shared_size", 0), 1)
    return 0 if settings["shared"][1] is None else settings.integer("shared", 0)


def _require_routed_layers(settings: Settings) -> None:
    name, experts = settings["experts"]
    is_missing = experts is None and settings.defaults["experts"] is None
    if (experts in (0, None) and not is_missing) or (experts == 1 and settings.model_type == "jamba"):
        raise ValueError(f"{name} is {experts}, so the model is dense")
    fields = settings.fields
    if fields.get("mlp_layer_types"):  # it overrides the other ways to say which layers are dense
        fields = {"mlp_layer_types": fields["mlp_layer_types"]}
    for key, value in fields.items():
        # In the other hybrid models, these list each layer's kind of attention.
        if key in ("layers_block_type", "layer_types") and settings.model_type != "nemotron_h":
            continue
        if _leaves_no_router(key, value, fields.get("num_hidden_layers")):
            raise ValueError(f"{settings.prefix}{key} leaves no layer with a router, so the model is dense")


def _leaves_no_router(key: str, value: Any, layers: Any) -> bool:
    match key, value, layers:
        case "hybrid_override_pattern", str(), _:
            return "E" not in value
        case "layers_block_type" | "layer_types" | "mlp_layer_types", list(), _:
            return "moe" not in value and "sparse" not in value
        case "moe_layers", list(), _:
            return not value
        case "moe_layer_freq", list(), _:
            return not any(value)
        case "mlp_only_layers", list(), int():
            return all(layer in value for layer in range(layers))
        case "first_k_dense_replace" | "num_dense_layers" | "num_dense_blocks" | "moe_layer_start_index", int(), int():
            return value >= layers
        case "decoder_sparse_step" | "interleave_moe_layer_step", int(), int():
            return value > layers
    return False
