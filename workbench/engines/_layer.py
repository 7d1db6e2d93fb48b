"""The part of a model's MoE layer that one rank holds."""

from dataclasses import dataclass
from typing import Any

from serving_kernels.tooling import arguments as argument

from ..model_shapes import Model, resolve_model

SCALE_BLOCK = 128  # block fp8 has one scale for a square of this side


@dataclass(frozen=True)
class Layer:
    """`experts` and `intermediate` are this rank's, and are the E and N in the name of an engine's table.

    `experts` and `top_k` include the `shared` experts that the engine fuses with the routed ones. `ep` ranks divide the
    routed experts between them.
    """

    experts: int
    intermediate: int
    hidden: int
    top_k: int
    is_fp8: bool
    ep: int = 1
    shared: int = 0

    @property
    def routed_experts(self) -> int:
        """Over all ranks."""
        return (self.experts - self.shared) * self.ep

    @property
    def block_shape(self) -> list[int] | None:
        return [SCALE_BLOCK, SCALE_BLOCK] if self.is_fp8 else None

    @property
    def shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Of the two products' weights."""
        return (self.experts, 2 * self.intermediate, self.hidden), (self.experts, self.hidden, self.intermediate)

    def __str__(self) -> str:
        sizes = f"E={self.experts}, N={self.intermediate}, hidden={self.hidden}, top_k={self.top_k}"
        return f"{sizes}, {'fp8' if self.is_fp8 else 'bf16'}" + f", ep={self.ep}" * (self.ep > 1)


def layer_of(engine: str, model: Any, tp: int, ep: int, dtype: str | None, fused_shared: bool | None) -> Layer:
    """Divide the model as the engine does, or raise if it could not."""
    tp, ep = argument.integer("tp", tp, 1), argument.integer("ep", ep, 1)
    argument.one_of("dtype", dtype, ("bf16", "fp8", None))
    argument.one_of("fused_shared", fused_shared, (True, False, None))
    found = resolve_model(model)
    if not isinstance(found, Model) or found.intermediate is None:
        raise ValueError("model does not give the experts' intermediate size: name a preset or a config.json")
    if str(found.activation).startswith("ungated"):
        raise ValueError(f"the model's activation is {found.activation}, but only gated experts can be tuned")
    if found.experts % ep:
        raise ValueError(f"ep is {ep}, which does not divide the model's {found.experts} experts")
    if engine == "sglang" and tp % ep:
        raise ValueError(f"ep is {ep} but must divide tp, which is {tp}: SGLang's tp counts all the ranks")
    if engine == "vllm" and ep > 1 and ep % tp:
        raise ValueError(f"ep is {ep} but must be 1 or a multiple of tp, which is {tp}: give the number of GPUs")
    parts, is_fp8 = max(1, tp // ep), (dtype or _stored_dtype(found)) == "fp8"
    if found.intermediate % parts:
        raise ValueError(f"tp is {tp}, but the intermediate size {found.intermediate} does not divide into {parts}")
    for name, size in (("intermediate", found.intermediate // parts), ("hidden", found.hidden)):
        if is_fp8 and size % SCALE_BLOCK:
            advice = ": lower tp or raise ep" * (name == "intermediate" and parts > 1)
            raise ValueError(f"a rank's {name} size is {size}, but fp8 needs a multiple of {SCALE_BLOCK}{advice}")
    shared = _fused_shared_experts(engine, found, ep, fused_shared)
    experts, top_k = found.experts // ep + shared, found.rule.top_k + shared
    return Layer(experts, found.intermediate // parts, found.hidden, top_k, is_fp8, ep, shared)


def _stored_dtype(model: Model) -> str:
    if (stored := model.quantization) is None:
        return "bf16"
    if (stored.dtype, stored.block) != ("fp8", (SCALE_BLOCK, SCALE_BLOCK)):
        kinds = f"'bf16', or 'fp8' in blocks of {SCALE_BLOCK} x {SCALE_BLOCK}"
        raise ValueError(f"the model's experts are stored as {stored}, but dtype must be {kinds}: give one of those")
    return "fp8"


def _fused_shared_experts(engine: str, model: Model, ep: int, wanted: bool | None) -> int:
    """SGLang runs the shared expert of DeepSeek-V3, and of the models built like it, as one more routed expert."""
    can_fuse = engine == "sglang" and ep == 1 and model.shared_experts == 1
    if wanted and not can_fuse:
        raise ValueError("fused_shared needs SGLang, ep=1 and a model with one shared expert")
    is_like_deepseek = model.biased and model.rule.scoring == "sigmoid" and model.experts <= 256
    return int(can_fuse and is_like_deepseek if wanted is None else wanted)
