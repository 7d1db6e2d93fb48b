"""Name the function between an expert's two products."""

from serving_kernels.tooling import arguments as argument

from ._settings import Settings

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
_SYNONYMS = {"swish": "silu", "gelu_python": "gelu"} | dict.fromkeys(_TANH_GELUS, "gelu_tanh")


def activation_of(settings: Settings) -> str:
    """A plain name means exactly that function, so a clamp or another constant is always part of the name."""
    key, name = settings["activation"]
    if not isinstance(name, str) or not name:
        raise ValueError(f"{key} is {name!r} but must be the name of an activation")
    name, limit = _SYNONYMS.get(name, name), settings.number("limit")
    if name == "gpt_oss":
        alpha = settings.number("alpha")
        return name if (alpha, limit) == (1.702, 7) else _with(name, alpha=alpha, limit=limit)
    if name == "situ":
        return _with(name, gate_cap=settings.number("gate_cap"), up_cap=settings.number("up_cap"))
    if limit is not None:
        return _with(f"clamped_{name}", limit=limit)
    if _is_clamped_in_some_layer(settings):
        return f"{name}_clamped_by_layer"
    return name if settings.defaults["gated"] else f"ungated_{name}"


def _with(name: str, **constants: float | None) -> str:
    stated = ", ".join(f"{key}={value}".removesuffix(".0") for key, value in constants.items() if value is not None)
    return f"{name}({stated})"


def _is_clamped_in_some_layer(settings: Settings) -> bool:
    key, limits = settings["layer_limits"]
    if not isinstance(limits, (list, tuple, type(None))):
        raise ValueError(f"{key} is {limits!r} but must be a list with a limit for each layer")
    return any(argument.number(key, limit or 0) for limit in limits or ())
