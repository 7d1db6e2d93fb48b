"""`Experts`, the weights of one MoE layer, and the checks of the tensors that are used with them."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ...runtime import arguments as check
from ...runtime.overlap import Overlap, overlap
from ...runtime.sizes import cdiv
from ...runtime.target import capability
from ..align import MAX_EXPERTS

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss")
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Weights have one scale for a square of this side, and activations one for this many columns of a row.
SCALE_BLOCK = 128
# A block of zeros is scaled as if this were its largest value, which avoids dividing by zero.
MIN_AMAX = 1e-10

_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class Experts:
    """The weights of one layer's E experts, whose hidden size is H and intermediate size is I. Nothing is copied.

    gate_up: [E, 2I, H], with the gate's rows first. It is bf16, fp16 or float8_e4m3fn.
    down: [E, H, I], of the same dtype.
    gate_up_scale, down_scale: for fp8 weights, the fp32 factor of each block of 128 x 128, partial blocks included.
    gate_up_bias, down_bias: [E, 2I] and [E, H]. The second is added before the routing weight is applied.
    activation: "silu", "gelu" or "gelu_tanh" for `activation(gate) * up`, or "gpt_oss" for that model's clamped one.
    interleaved: True if the rows of `gate_up` and its bias alternate between gate and up, as in gpt-oss's checkpoints.
    """

    gate_up: Tensor
    down: Tensor
    _: KW_ONLY
    gate_up_scale: Tensor | None = None
    down_scale: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "silu"
    interleaved: bool = False

    def __post_init__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return  # the torch op rebuilds this object from its fields, and checks it then
        check.one_of("activation", self.activation, ACTIVATIONS)
        check.one_of("interleaved", self.interleaved, (True, False))
        check.tensor("gate_up", self.gate_up, (*_HALVES, FP8), (3,))
        check.tensor("down", self.down, (self.gate_up.dtype,), (3,), self.gate_up.device)
        count, rows, hidden = shape = list(self.gate_up.shape)
        if not 1 <= count <= MAX_EXPERTS:
            raise ValueError(f"gate_up has {count} experts but must have 1 to {MAX_EXPERTS}")
        if rows % 2 or not (rows and hidden):
            raise ValueError(
                f"gate_up has shape {shape} but must be [experts, 2 * intermediate, hidden], and not empty"
            )
        _check_shape("down", self.down, [count, hidden, rows // 2], f"gate_up is {shape}")
        _check_scale_and_bias("gate_up", self.gate_up, self.gate_up_scale, self.gate_up_bias)
        _check_scale_and_bias("down", self.down, self.down_scale, self.down_bias)

    @property
    def num_experts(self) -> int:
        """E."""
        return self.down.shape[0]

    @property
    def hidden_size(self) -> int:
        """H."""
        return self.down.shape[1]

    @property
    def intermediate_size(self) -> int:
        """I."""
        return self.down.shape[2]


def _check_shape(name: str, tensor: Tensor, shape: list[int], reason: str) -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but must have {shape}, since {reason}")


def _check_scale_and_bias(name: str, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
    count, rows, columns = shape = list(weight.shape)
    if weight.dtype == FP8 and scale is None:
        raise ValueError(f"{name} is {FP8}, so {name}_scale is needed")
    if scale is not None:
        if weight.dtype != FP8:
            raise ValueError(f"{name}_scale is given, but {name} is {weight.dtype} and only {FP8} takes scales")
        check.tensor(f"{name}_scale", scale, (torch.float32,), (3,), weight.device)
        blocks = [count, cdiv(rows, SCALE_BLOCK), cdiv(columns, SCALE_BLOCK)]
        _check_shape(f"{name}_scale", scale, blocks, f"{name} is {shape} and a block is {SCALE_BLOCK} x {SCALE_BLOCK}")
    if bias is not None:
        check.tensor(f"{name}_bias", bias, check.FLOATS, (2,), weight.device)
        _check_shape(f"{name}_bias", bias, [count, rows], f"{name} is {shape}")


def check_hidden(hidden: Tensor, experts: Experts) -> None:
    check.tensor("hidden", hidden, _HALVES, (2,))
    if experts.gate_up.dtype not in (FP8, hidden.dtype):
        raise TypeError(f"hidden is {hidden.dtype} but the experts' weights are {experts.gate_up.dtype}")
    if hidden.shape[1] != experts.hidden_size:
        raise ValueError(f"hidden has {hidden.shape[1]} columns but the experts' hidden size is {experts.hidden_size}")


def require_fp8_support(device: torch.device, reason: str = "the experts' weights are fp8") -> None:
    if 0 < (found := capability(device)) < 89:
        raise ValueError(f"{reason}, which needs sm_89 or later, but the GPU is sm_{found}")


def checked_output(
    out: Tensor | None, hidden: Tensor, shared: Tensor | None, experts: Experts, **others: Tensor | None
) -> Tensor:
    """Check `shared` and `out`, and allocate `out` if it is None. `others` are the call's remaining tensors."""
    for name, tensor in (("shared", shared), ("out", out)):
        if tensor is not None:
            check.tensor(name, tensor, (hidden.dtype,), (2,))
            if tensor.shape != hidden.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)} but hidden has {list(hidden.shape)}")
    if out is None:
        return hidden.new_empty(hidden.shape)
    check.distinct_rows("out", out)
    inputs = {"hidden": hidden, "shared": shared, **others} | {f"experts.{k}": v for k, v in vars(experts).items()}
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and tensor.dim() and overlap(tensor, out):
            # A token's result is written only after all that needs its own row has run.
            is_same = (tensor.data_ptr(), tensor.stride(0)) == (out.data_ptr(), out.stride(0))
            if not (is_same and name in ("hidden", "shared")):
                raise Overlap(f"out overlaps {name}, so a result could overwrite what is still to be read")
    return out
