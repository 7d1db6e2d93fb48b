"""The model presets, and the names by which a case refers to a router.

Source hashes cover this module, so that a changed preset is not shown with its old timings.
"""

import difflib
import re
from typing import Annotated, NamedTuple

from serving_kernels.tooling import SCORINGS, Rule

from ._model import Model, Quantization

# Marks the `model` parameter of an `inputs` function as a router's name. Without it, `model` is an ordinary parameter.
RouterName = Annotated[str, "what router_named reads"]


class Router(NamedTuple):
    experts: int
    biased: bool
    rule: Rule


_FP8 = Quantization("fp8", "fp8", (128, 128))
_MXFP4 = Quantization("mxfp4", "fp4", (1, 32))
_V4_GATE = "clamped_silu(limit=10)"
_KIMI_K2 = Model(384, True, Rule(8, "sigmoid", scale=2.827), 1, 7168, 163840, 2048, "silu", _FP8)

# A stored case names its router by the first preset that has it, so add new names and rows at the end.
# fmt: off
_ROWS = {
    "deepseek-v3 deepseek-r1 deepseek-v3.2":
        Model(256, True, Rule(8, "sigmoid", 8, 4, scale=2.5), 1, 7168, 129280, 2048, "silu", _FP8),
    "deepseek-v2":
        Model(160, False, Rule(6, "softmax", 8, 3, renormalize=False, scale=16.0), 2, 5120, 102400, 1536, "silu"),
    "deepseek-v2-lite": Model(64, False, Rule(6, renormalize=False), 2, 2048, 102400, 1408, "silu"),
    "deepseek-v4-flash": Model(256, True, Rule(6, "sqrtsoftplus", scale=1.5), 1, 4096, 129280, 2048, _V4_GATE, _MXFP4),
    "deepseek-v4-pro": Model(384, True, Rule(6, "sqrtsoftplus", scale=2.5), 1, 7168, 129280, 3072, _V4_GATE, _MXFP4),
    "glm-4.5": Model(160, True, Rule(8, "sigmoid", scale=2.5), 1, 5120, 151552, 1536, "silu"),
    "glm-4.5-air": Model(128, True, Rule(8, "sigmoid"), 1, 4096, 151552, 1408, "silu"),
    "glm-5 glm-5.1 glm-5.2": Model(256, True, Rule(8, "sigmoid", scale=2.5), 1, 6144, 154880, 2048, "silu"),
    "gpt-oss-120b": Model(128, False, Rule(4), 0, 2880, 201088, 2880, "gpt_oss", _MXFP4),
    "kimi-k2": _KIMI_K2,
    "kimi-k2.5": _KIMI_K2._replace(quantization=Quantization("compressed-tensors", "int4", (1, 32))),
    "kimi-k3": Model(896, True, Rule(16, "sigmoid"), 2, 3584, 163840, 3072, "situ(gate_cap=4, up_cap=25)",
                     Quantization("compressed-tensors", "fp4", (1, 32))),
    "llama-4-maverick": Model(128, False, Rule(1, "sigmoid", renormalize=False), 1, 5120, 202048, 8192, "silu"),
    "minimax-m2 minimax-m2.5 minimax-m2.7": Model(256, True, Rule(8, "sigmoid"), 0, 3072, 200064, 1536, "silu", _FP8),
    "minimax-m3": Model(128, True, Rule(4, "sigmoid", scale=2.0), 1, 6144, 200064, 3072, "gpt_oss"),
    "mixtral mixtral-8x7b": Model(8, False, Rule(2), 0, 4096, 32000, 14336, "silu"),
    "nemotron-3-ultra": Model(512, True, Rule(22, "sigmoid", scale=5.0), 1, 2048, 131072, 5120, "ungated_relu2"),
    "qwen3 qwen3-30b-a3b": Model(128, False, Rule(8), 0, 2048, 151936, 768, "silu"),
    "qwen3-235b-a22b": Model(128, False, Rule(8), 0, 4096, 151936, 1536, "silu"),
    "qwen3-next qwen3-next-80b-a3b": Model(512, False, Rule(10), 1, 2048, 151936, 512, "silu"),
    "qwen3.5-397b-a17b": Model(512, False, Rule(10), 1, 4096, 248320, 1024, "silu"),
}
# fmt: on
PRESETS = {name: model for names, model in _ROWS.items() for name in names.split()}

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
DESCRIPTION = re.compile(
    rf"top(?P<top_k>\d+)of(?P<experts>\d+)-(?P<scoring>{'|'.join(SCORINGS)})(?P<biased>-bias)?"
    r"(?:-groups(?P<top_groups>\d+)of(?P<groups>\d+))?(?P<renormalize>-renorm)?"
    rf"(?:-scale(?P<scale>{_NUMBER}))?(?:-cap(?P<softcap>{_NUMBER}))?"
)


def name_of(router: Router) -> str:
    """The name of the first preset with this router, or else a description such as top4of64-sigmoid-bias-renorm."""
    for name, model in PRESETS.items():
        if model[:3] == router:
            return name
    experts, biased, rule = router
    parts = {
        f"top{rule.top_k}of{experts}-{rule.scoring}": True,
        "bias": biased,
        f"groups{rule.top_groups}of{rule.groups}": rule.groups > 1,
        "renorm": rule.renormalize,
        f"scale{float(rule.scale)}".removesuffix(".0"): rule.scale != 1,
        f"cap{float(rule.softcap)}".removesuffix(".0"): rule.softcap != 0,
    }
    return "-".join(part for part, applies in parts.items() if applies)


def router_named(name: str) -> Router:
    """The inverse of `name_of`. It also accepts the name of any preset."""
    if name in PRESETS:
        return Router(*PRESETS[name][:3])
    if not (found := DESCRIPTION.fullmatch(str(name))):
        raise unknown_model(name)
    rule = Rule(
        int(found["top_k"]),
        found["scoring"],
        int(found["groups"] or 1),
        int(found["top_groups"] or 1),
        bool(found["renormalize"]),
        float(found["scale"] or 1),
        float(found["softcap"] or 0),
    )
    return Router(int(found["experts"]), bool(found["biased"]), rule)


def unknown_model(name: str) -> ValueError:
    typed = str(name).rpartition("/")[2].lower()
    close = [known for known in PRESETS if typed and typed in known] or difflib.get_close_matches(typed, PRESETS)
    guess = f" Close matches: {', '.join(close)}." if close else ""
    return ValueError(
        f"model is {name!r} but must be one of the presets, or the path of a config.json or its folder."
        f"{guess} The presets are: {', '.join(sorted(PRESETS))}"
    )
