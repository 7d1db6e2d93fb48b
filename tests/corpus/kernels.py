"""Released kernels that we did not write, each adopted as an engineer would: a reference, one example and defaults.

Every kernel is imported from its package. Sizes are ragged, so that masks and bounds matter.
"""

import importlib.util
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import workbench as wb

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


class Entry(NamedTuple):
    family: str
    package: str
    build: Callable[[], wb.Impl]
    is_quick: bool  # in the interpreter

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None

    def adopt(self):
        torch.manual_seed(0)
        return self.build()


CORPUS: dict[str, Entry] = {}
_PACKAGES = {"liger": "liger_kernel", "fla": "fla", "xgrammar": "xgrammar", "sglang": "sglang"}


def entry(family, quick=False):
    def add(build):
        CORPUS[build.__name__] = Entry(family, _PACKAGES[build.__name__.partition("_")[0]], build, quick)

    return add


def normal(*shape, dtype=BF16, mean=0.0, std=1.0):
    return (mean + std * torch.randn(shape)).to(dtype)


def rms(x, eps):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def quantised(x, group, dtype):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / (127 if dtype == torch.int8 else 448)
    values = (groups / scales).round() if dtype == torch.int8 else (groups / scales).clamp(-448, 448)
    return values.to(dtype).flatten(-2), scales.squeeze(-1)


def causal_attention(q, k, v):
    """On [batch, tokens, heads, width], with fewer heads of keys than of queries."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def experts(x, gate_up, down, weights, ids):
    out = torch.zeros_like(x, dtype=FP32)
    for expert in range(len(down)):
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, -1)
        out.index_add_(0, tokens, ((F.silu(gate) * up) @ down[expert].T * weights[tokens, slots, None]).float())
    return out.to(x.dtype)


def routed(tokens, hidden, width, count=8, top_k=2):
    weights, ids = torch.randn(tokens, count).softmax(-1).topk(top_k)
    gate_up, down = normal(count, 2 * width, hidden, std=hidden**-0.5), normal(count, hidden, width, std=width**-0.5)
    return normal(tokens, hidden), gate_up, down, weights, ids.int()


@entry("norms", quick=True)
def liger_rms_norm():
    from liger_kernel.ops.rms_norm import rms_norm_forward

    def reference(x, weight, eps, offset, casting_mode, row_mode):
        return rms(x, eps).to(x.dtype) * (offset + weight)

    return wb.adopt(rms_norm_forward, reference, normal(13, 1000), normal(1000), 1e-6, 0.0, "llama", None)


@entry("norms")
def liger_fused_add_rms_norm():
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    def reference(x, residual, weight, eps, offset, casting_mode):
        return (rms(x + residual, eps) * (offset + weight.float())).to(x.dtype), x + residual

    example = normal(13, 1000), normal(13, 1000), normal(1000, std=0.3), 1e-6, 1.0, "gemma"
    return wb.adopt(fused_add_rms_norm_forward, reference, *example)


@entry("norms", quick=True)
def liger_layer_norm():
    from liger_kernel.ops.layer_norm import layer_norm_forward

    def reference(x, weight, bias, eps):
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    example = normal(13, 1000, dtype=FP16, mean=0.5), normal(1000, dtype=FP16), normal(1000, dtype=FP16), 1e-5
    return wb.adopt(layer_norm_forward, reference, *example)


@entry("norms")
def liger_group_norm():
    from liger_kernel.ops.group_norm import group_norm_forward

    def reference(x, channels, groups, weight, bias, eps):
        return F.group_norm(x, groups, weight, bias, eps)

    example = normal(3, 12, 100, dtype=FP32, mean=0.5), 12, 4, normal(12, dtype=FP32), normal(12, dtype=FP32), 1e-5
    return wb.adopt(group_norm_forward, reference, *example)


@entry("norms")
def liger_poly_norm():
    from liger_kernel.ops.poly_norm import poly_norm_forward

    def reference(x, weight, bias):
        return sum(w * rms(x**power, 1e-6) for w, power in zip(weight, (3, 2, 1), strict=True)) + bias

    example = normal(13, 1000, dtype=FP32), normal(3, dtype=FP32), normal(1, dtype=FP32)
    return wb.adopt(poly_norm_forward, reference, *example)


@entry("norms", quick=True)
def fla_l2_norm():
    from fla.modules.norm.l2norm import l2norm_fwd

    def reference(x):
        return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return wb.adopt(l2norm_fwd, reference, normal(37, 100))


@entry("norms")
def fla_gated_rms_norm():
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    def reference(x, gate, weight, bias):
        return (rms(x, 1e-6) * weight * F.silu(gate.float())).to(x.dtype)

    return wb.adopt(rms_norm_gated, reference, normal(37, 200), normal(37, 200), normal(200), None)


@entry("activations", quick=True)
def liger_swiglu():
    from liger_kernel.ops.swiglu import swiglu_forward

    def reference(gate, up):
        return F.silu(gate) * up

    return wb.adopt(lambda gate, up: swiglu_forward(gate, up)[2], reference, normal(13, 1000), normal(13, 1000))


@entry("activations", quick=True)
def liger_geglu():
    from liger_kernel.ops.geglu import geglu_forward

    def reference(gate, up):
        return F.gelu(gate, approximate="tanh") * up

    return wb.adopt(lambda gate, up: geglu_forward(gate, up)[2], reference, normal(13, 1000), normal(13, 1000))


@entry("activations")
def liger_dynamic_tanh():
    from liger_kernel.ops.dyt import liger_dyt_fwd

    def reference(x, alpha, gamma, beta):
        return (torch.tanh(alpha.float() * x) * gamma + beta).to(x.dtype)

    return wb.adopt(
        liger_dyt_fwd, reference, normal(13, 1000), normal(1, mean=0.5, std=0.1), normal(1000), normal(1000)
    )


@entry("activations")
def liger_softmax():
    from liger_kernel.ops.softmax import _softmax_forward

    def reference(x):
        return x.softmax(-1)

    return wb.adopt(_softmax_forward, reference, normal(13, 1000, dtype=FP32, std=2))


@entry("activations")
def fla_swiglu():
    from fla.modules.activations.ops import swiglu_fwd

    def reference(gate, up):
        return F.silu(gate) * up

    return wb.adopt(swiglu_fwd, reference, normal(13, 1000, dtype=FP16), normal(13, 1000, dtype=FP16))


@entry("activations")
def sglang_gelu_and_mul():
    from sglang.kernels.ops.activation.gelu_and_mul_triton import gelu_and_mul_triton

    def reference(x):
        gate, up = x.chunk(2, -1)
        return F.gelu(gate) * up

    return wb.adopt(gelu_and_mul_triton, reference, normal(13, 2000))


@entry("activations")
def sglang_soft_cap():
    from sglang.kernels.ops.activation.softcap import softcap_inplace_logits

    def reference(logits, cap):
        logits.copy_(cap * torch.tanh(logits / cap))

    return wb.adopt(softcap_inplace_logits, reference, normal(5, 3001, dtype=FP32, std=20), 30.0)


@entry("RoPE", quick=True)
def liger_rope():
    from liger_kernel.ops.rope import rope_forward

    def reference(q, k, cos, sin):
        for x in (q, k):
            x.copy_(rotated(x, cos[:, None, :, :24], sin[:, None, :, :24]))

    angles = torch.rand(1, 7, 24).repeat(1, 1, 2) * 2 * math.pi
    q, k = (normal(2, 7, heads, 48).transpose(1, 2) for heads in (6, 3))
    return wb.adopt(rope_forward, reference, q, k, angles.cos().to(BF16), angles.sin().to(BF16))


@entry("RoPE")
def fla_rope():
    from fla.modules.rotary.ops import rotary_embedding

    def reference(x, cos, sin):
        return rotated(x.float(), cos[:, None], sin[:, None]).to(x.dtype)

    angles = torch.rand(37, 24) * 2 * math.pi
    return wb.adopt(rotary_embedding, reference, normal(2, 37, 3, 48), angles.cos().to(BF16), angles.sin().to(BF16))


@entry("quantisers")
def sglang_int8_per_token():
    from sglang.kernels.ops.quantization.int8_kernel import per_token_quant_int8

    def reference(x):
        return quantised(x, x.shape[1], torch.int8)

    return wb.adopt(per_token_quant_int8, reference, normal(13, 1000))


@entry("quantisers")
def sglang_fp8_per_group():
    from sglang.kernels.ops.quantization.fp8_kernel import _per_token_group_quant_8bit_raw

    def reference(x, group):
        return quantised(x, group, E4M3)

    return wb.adopt(_per_token_group_quant_8bit_raw, reference, normal(13, 960), 96)


@entry("quantisers")
def sglang_fp8_activations():
    from sglang.kernels.ops.quantization.act_quant_triton import act_quant

    def reference(x):
        return quantised(x, 128, E4M3)

    return wb.adopt(act_quant, reference, normal(37, 384))


@entry("quantisers")
def sglang_fp8_static():
    from sglang.kernels.ops.quantization.fp8_kernel import static_quant_fp8

    def reference(x, scale):
        return (x.float() / scale).clamp(-448, 448).to(E4M3)

    return wb.adopt(static_quant_fp8, reference, normal(13, 1000), torch.tensor([0.007]))


@entry("products")
def fla_matmul():
    from fla.ops.utils.matmul import matmul

    return wb.adopt(matmul, lambda a, b: a @ b, normal(150, 7000, dtype=FP16), normal(7000, 200, dtype=FP16))


@entry("products")
def sglang_router_product():
    from sglang.kernels.ops.moe.router import fused_moe_router_cudacore

    def reference(x, weight, top_k, cap):
        weights, ids = (cap * torch.tanh(x.float() @ weight.float().T / cap)).softmax(-1).topk(top_k)
        return weights, ids.int()

    return wb.adopt(fused_moe_router_cudacore, reference, normal(13, 1000), normal(8, 1000, std=0.03), 2, 30.0)


@entry("attention")
def fla_causal_attention():
    from fla.ops.attn.parallel import parallel_attn

    example = normal(2, 200, 4, 48), normal(2, 200, 2, 48), normal(2, 200, 2, 48)
    return wb.adopt(parallel_attn, causal_attention, *example)


@entry("attention")
def fla_decoding_attention():
    from fla.ops.attn.decoding import attn_decoding_one_step

    def reference(q, k, v, cu_seqlens):
        caches = zip(q[0], *(t[0].tensor_split(cu_seqlens[1:-1].tolist()) for t in (k, v)), strict=True)
        rows = [F.scaled_dot_product_attention(a[:, None], b.transpose(0, 1), c.transpose(0, 1)) for a, b, c in caches]
        return torch.stack(rows).squeeze(2)[None]

    example = normal(1, 3, 2, 48), normal(1, 300, 2, 48), normal(1, 300, 2, 48)
    return wb.adopt(attn_decoding_one_step, reference, *example, cu_seqlens=torch.tensor([0, 37, 170, 300]).int())


@entry("attention")
def fla_gated_linear_attention():
    from fla.ops.gla import fused_recurrent_gla

    def reference(q, k, v, gk):
        state, rows = 0, []
        for step in range(q.shape[1]):
            a, b, c, gate = (t[:, step].float() for t in (q, k, v, gk))
            state = state * gate.exp()[..., None] + b[..., None] * c[..., None, :]
            rows.append((state * a[..., None]).sum(-2) * q.shape[-1] ** -0.5)
        return torch.stack(rows, 1).to(q.dtype)

    example = *(normal(2, 19, 2, 24) for _ in range(3)), F.logsigmoid(normal(2, 19, 2, 24, mean=2))
    return wb.adopt(fused_recurrent_gla, reference, *example)


@entry("losses", quick=True)
def liger_cross_entropy():
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    def reference(logits, target):
        return F.cross_entropy(logits, target, label_smoothing=0.1, reduction="none")

    def launcher(logits, target):
        return cross_entropy_forward(logits, target, None, -100, 0.0, 0.1, "none", None, False)

    return wb.adopt(launcher, reference, normal(13, 3001, dtype=FP32, std=2), torch.randint(3001, (13,)))


@entry("losses")
def liger_kl_divergence():
    from liger_kernel.ops.kl_div import kldiv_forward_triton

    def reference(log_p, q, log_target, reduction, eps):
        return F.kl_div(log_p, q, reduction=reduction)

    example = torch.randn(13, 1000).log_softmax(-1), torch.randn(13, 1000).softmax(-1), False, "batchmean", 1e-10
    return wb.adopt(kldiv_forward_triton, reference, *example)


@entry("losses")
def fla_cross_entropy():
    from fla.modules.fused_cross_entropy.ops import cross_entropy_loss

    def reference(logits, target):
        return F.cross_entropy(logits.float(), target, reduction="none")

    return wb.adopt(cross_entropy_loss, reference, normal(13, 3001, std=2), torch.randint(3001, (13,)))


@entry("losses")
def fla_log_sum_exp():
    from fla.ops.utils.logsumexp import logsumexp_fwd

    return wb.adopt(logsumexp_fwd, lambda x: x.logsumexp(-1), normal(13, 3001, dtype=FP32, std=2))


@entry("fused MoE")
def sglang_fused_experts():
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

    return wb.adopt(fused_experts_impl, experts, *routed(37, 328, 136))


@entry("fused MoE")
def sglang_weighted_sum():
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum

    def reference(x, weights):
        return (x.float() * weights[:, :, None]).sum(1).to(x.dtype)

    return wb.adopt(moe_fused_mul_sum, reference, normal(13, 6, 1000), torch.rand(13, 6))


@entry("fused MoE")
def sglang_sum_reduce():
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import moe_sum_reduce_triton

    def reference(x, out, scale):
        out.copy_(x.float().sum(1) * scale)

    return wb.adopt(moe_sum_reduce_triton, reference, normal(13, 6, 1000), torch.empty(13, 1000, dtype=BF16), 2.5)


@entry("masks", quick=True)
def xgrammar_bitmask():
    from xgrammar.kernels.apply_token_bitmask_inplace_triton import apply_token_bitmask_inplace_triton

    def reference(logits, bitmask):
        allowed = (bitmask[:, :, None] >> torch.arange(32, device=bitmask.device)) & 1
        logits.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)

    example = normal(5, 5003, dtype=FP32), torch.randint(-(2**31), 2**31, (5, 157), dtype=torch.int32)
    return wb.adopt(apply_token_bitmask_inplace_triton, reference, *example)


def sglang_int8_per_group():
    """Not in the corpus, because it is wrong: it truncates where SGLang's other int8 quantiser rounds."""
    from sglang.kernels.ops.quantization.int8_kernel import per_token_group_quant_int8

    return wb.adopt(per_token_group_quant_int8, lambda x, group: quantised(x, group, torch.int8), normal(13, 960), 96)
