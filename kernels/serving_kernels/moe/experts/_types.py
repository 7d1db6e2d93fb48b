"""`Experts`, the weights of one MoE layer, and the checks of the tensors that are used with them."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ...runtime import arguments as check
from ...runtime.overlap import Overlap, overlap
from ...runtime.sizes import cdiv
from ...runtime.target import capability
from ..align import MAX_EXPERTS
from ._packed_layout import GROUP_SIZES, MXFP4, SCALE_DTYPES
from ._repacking import Stored, repack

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
    packing, group_size, gate_up_zero, down_zero: describe 4-bit weights, and are set by `from_packed`. The weights,
        scales and zero points are then int32 words in an internal layout, still with the expert as first dimension.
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
    packing: str | None = None
    group_size: int = 0
    gate_up_zero: Tensor | None = None
    down_zero: Tensor | None = None

    @classmethod
    def from_packed(
        cls,
        format: str,
        *,
        down: Stored,
        gate: Stored | None = None,
        up: Stored | None = None,
        gate_up: Stored | None = None,
        checkpoint_format: str | None = None,
        activation: str | None = None,
        interleaved: bool | None = None,
        device: torch.device | str | None = None,
    ) -> "Experts":
        """Repack a checkpoint's 4-bit experts, one matrix at a time. The result shares no memory with them.

        format: "gptq", "awq", "compressed-tensors" or "mxfp4". The group size is read from the shapes.
        gate, up, down: for each expert, a dict of that matrix's tensors under the checkpoint's names, such as
            "qweight", "scales" and "qzeros". One dict of tensors that are stacked over the experts works too.
        gate_up: in place of `gate` and `up`, for a checkpoint that stores them as one matrix.
        checkpoint_format: for "gptq", the value in the checkpoint's config. "gptq", the default, stores each zero
            point minus one, and "gptq_v2" stores it as it is.
        activation: by default "gpt_oss" for "mxfp4", and otherwise "silu".
        interleaved: whether the rows of `gate_up` alternate between gate and up. By default, only for "mxfp4".
        device: where the result is put. By default, where the first expert's weights are.
        """
        if activation is None:
            activation = "gpt_oss" if format == MXFP4 else "silu"
        check.one_of("activation", activation, ACTIVATIONS)
        matrices = {"gate": gate, "up": up, "gate_up": gate_up, "down": down}
        return cls(**repack(format, matrices, checkpoint_format, interleaved, device), activation=activation)

    def __post_init__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return  # the torch op rebuilds this object from its fields, and checks it then
        check.one_of("activation", self.activation, ACTIVATIONS)
        check.one_of("interleaved", self.interleaved, (True, False))
        check.one_of("packing", self.packing, (None, *SCALE_DTYPES))
        if self.packing is None:
            _check_not_packed(self)
        check.tensor("gate_up", self.gate_up, (torch.int32,) if self.packing else (*_HALVES, FP8), (3,))
        check.tensor("down", self.down, (self.gate_up.dtype,), (3,), self.gate_up.device)
        count, rows, hidden = shape = list(self.gate_up.shape)
        if not 1 <= count <= MAX_EXPERTS:
            raise ValueError(f"gate_up has {count} experts but must have 1 to {MAX_EXPERTS}")
        if rows % 2 or not (rows and hidden):
            raise ValueError(
                f"gate_up has shape {shape} but must be [experts, 2 * intermediate, hidden], and not empty"
            )
        if self.packing:
            _check_packed(self, self.packing)
        else:
            check.shape("down", self.down, [count, hidden, rows // 2], f"gate_up is {shape}")
            _check_scale("gate_up", self.gate_up, self.gate_up_scale)
            _check_scale("down", self.down, self.down_scale)
        _check_bias("gate_up", self.gate_up, self.gate_up_bias)
        _check_bias("down", self.down, self.down_bias)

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
        return self.gate_up.shape[1] // 2


def _check_scale(name: str, weight: Tensor, scale: Tensor | None) -> None:
    count, rows, columns = shape = list(weight.shape)
    if weight.dtype == FP8 and scale is None:
        raise ValueError(f"{name} is {FP8}, so {name}_scale is needed")
    if scale is not None:
        if weight.dtype != FP8:
            raise ValueError(f"{name}_scale is given, but {name} is {weight.dtype} and only {FP8} takes scales")
        check.tensor(f"{name}_scale", scale, (torch.float32,), (3,), weight.device)
        blocks = [count, cdiv(rows, SCALE_BLOCK), cdiv(columns, SCALE_BLOCK)]
        check.shape(f"{name}_scale", scale, blocks, f"{name} is {shape} and a block is {SCALE_BLOCK} x {SCALE_BLOCK}")


def _check_bias(name: str, weight: Tensor, bias: Tensor | None) -> None:
    if bias is not None:
        check.tensor(f"{name}_bias", bias, check.FLOATS, (2,), weight.device)
        check.shape(f"{name}_bias", bias, list(weight.shape[:2]), f"{name} is {list(weight.shape)}")


def _check_not_packed(experts: Experts) -> None:
    advice = "4-bit weights must go through Experts.from_packed"
    if (dtype := getattr(experts.gate_up, "dtype", None)) in (torch.int32, torch.uint8):
        raise TypeError(f"gate_up is {dtype} but must be bf16, fp16 or {FP8}: {advice}")
    if experts.group_size or experts.gate_up_zero is not None or experts.down_zero is not None:
        raise ValueError(f"group_size, gate_up_zero or down_zero is given, but packing is None: {advice}")


def _check_packed(experts: Experts, packing: str) -> None:
    check.one_of("group_size", experts.group_size, GROUP_SIZES)
    if experts.interleaved:
        raise ValueError("interleaved is True but must be False for 4-bit weights, whose rows from_packed has sorted")
    count, rows, words = shape = list(experts.gate_up.shape)
    hidden, intermediate, group = 8 * words, rows // 2, experts.group_size
    if hidden % group or intermediate % group:
        raise ValueError(f"group_size is {group} but must divide the sizes {hidden} and {intermediate}")
    check.shape("down", experts.down, [count, hidden, intermediate // 8], f"gate_up is {shape}")
    for name, outputs, depth in (("gate_up", rows, hidden), ("down", hidden, intermediate)):
        for field, bits in ((f"{name}_scale", 8 * SCALE_DTYPES[packing].itemsize), (f"{name}_zero", 4)):
            if (tensor := getattr(experts, field)) is None and field.endswith("_zero"):
                continue
            if packing == MXFP4 and field.endswith("_zero"):
                raise ValueError(f"{field} is given, but MXFP4 has no zero points")
            check.tensor(field, tensor, (torch.int32,), (3,), experts.gate_up.device)
            reason = f"gate_up is {shape} and a group of {group} takes {bits} bits"
            check.shape(field, tensor, [count, cdiv(depth // group * bits, 32), outputs], reason)


def check_hidden(hidden: Tensor, experts: Experts) -> None:
    check.tensor("hidden", hidden, _HALVES, (2,))
    if experts.packing is None and experts.gate_up.dtype not in (FP8, hidden.dtype):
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
