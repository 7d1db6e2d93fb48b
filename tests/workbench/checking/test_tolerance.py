"""The default tolerance passes honest arithmetic, and names what is wrong with the rest."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import workbench as wb
from tests.support import DEVICE

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def check(launcher, reference, *example, **options):
    return wb.check(wb.adopt(launcher, reference, *example, **options), isolate=False)


def rejects(message):
    return pytest.raises(wb.Mismatch, match=message)


def attention(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()).to(q.dtype)


def flash(q, k, v, scale=1.0, keys=None):
    scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5 * scale)[..., :keys]
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights.to(q.dtype).float() @ v.float()[..., :keys, :] / weights.sum(-1, keepdim=True)).to(q.dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("tokens", [64, 500])
def test_attention_may_round_its_probabilities_but_not_lose_a_key(dtype, tokens):
    example = [torch.randn(1, 2, tokens, 64).to(dtype) for _ in range(3)]
    for reference in (attention, F.scaled_dot_product_attention):
        assert check(flash, reference, *example)
        assert check(F.scaled_dot_product_attention, reference, *example)
        with rejects("is wrong"):
            check(lambda q, k, v: flash(q, k, v, keys=-1), reference, *example)
    with rejects("is wrong"):
        check(lambda q, k, v: flash(q, k, v, scale=1.02), attention, *example)


def test_a_mismatch_points_past_the_honest_errors():
    def with_one_nan(q, k, v):
        out = flash(q, k, v)
        out[-1, -1] = torch.nan
        return out

    with rejects(r"result\[63, 63\] is nan .*; 1 of 4096"):
        check(with_one_nan, attention, *torch.randn(3, 64, 64).to(BF16))


@triton.jit
def product_kernel(a, b, out, N, K, PRECISION: tl.constexpr, TOTAL: tl.constexpr, IMPRECISE: tl.constexpr, terms):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros([64, 64], tl.float32)
    for start in range(0, K, 128):
        k = start + tl.arange(0, 128)
        first = tl.load(a + rows[:, None] * K + k[None, :], k[None, :] < terms, 0.0)
        second = tl.load(b + columns[None, :] * K + k[:, None])
        total = tl.dot(first, second, total, input_precision=PRECISION, max_num_imprecise_acc=IMPRECISE)
        if tl.float32 != TOTAL:
            total = total.to(TOTAL).to(tl.float32)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


def check_product(dtype, terms, precision=None, total=tl.float32, imprecise=None, lost=0, out=None, **options):
    size, out = 1024 if DEVICE == "cuda" else 64, out or dtype

    def launch(a, b):
        result = a.new_empty(size, size, dtype=out)
        product_kernel[size // 64, size // 64](
            a, b, result, size, terms, precision, total, imprecise, terms - lost, num_stages=2
        )
        return result

    a, b = (torch.randn(size, terms).to(dtype) for _ in range(2))
    mine = wb.adopt(launch, lambda a, b: (a.float() @ b.float().T).to(out), a, b, contiguous=True, **options)
    return wb.check(mine, isolate=False)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_long_product_passes_unless_it_loses_a_term_or_has_a_narrow_accumulator(dtype):
    assert check_product(dtype, 7168)
    assert check_product(dtype, 7168, out=FP32)
    with rejects("is wrong"):
        check_product(dtype, 7168, lost=1)
    with rejects("accumulator"):
        check_product(dtype, 7168, total=tl.float16 if dtype == FP16 else tl.bfloat16)


def test_tf32_is_named_and_can_be_allowed():
    assert check_product(FP32, 1024, "ieee")
    with rejects("TF32.*allow_tf32=True"):
        check_product(FP32, 1024)
    assert check_product(FP32, 1024, allow_tf32=True)
    with pytest.raises(wb.Mismatch) as caught:
        check_product(FP32, 1024, lost=1, allow_tf32=True)
    assert "TF32" not in str(caught.value)


@pytest.mark.gpu
@pytest.mark.parametrize("out", [BF16, FP32])
def test_the_short_accumulator_of_fp8_is_named_and_can_be_allowed(out):
    with rejects("allow_fp8_accumulation=True"):
        check_product(E4M3, 7168, out=out)
    assert check_product(E4M3, 7168, out=out, allow_fp8_accumulation=True)
    with rejects("is wrong"):
        check_product(E4M3, 7168, out=out, lost=1, allow_fp8_accumulation=True)


@pytest.mark.gpu
@pytest.mark.parametrize("out", [BF16, FP32])
@pytest.mark.parametrize("terms", [128, 7168])
def test_fp8_that_moves_to_fp32_after_each_block_passes(out, terms):
    assert check_product(E4M3, terms, out=out, imprecise=128)
    with rejects("is wrong"):
        check_product(E4M3, terms, out=out, imprecise=128, lost=1)


def truncated(values, dtype):
    nearest = values.to(dtype)
    as_bits = nearest.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return (as_bits - (nearest.float().abs() > values.abs()).to(as_bits.dtype)).view(dtype)


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, BF16, FP16])
def test_a_cast_that_truncates_or_is_scaled_is_caught(dtype):
    x, scale = torch.randn(16, 256), 0.94 if dtype.itemsize == 1 else 1 - torch.finfo(dtype).eps / 2
    assert check(lambda x: (x * 3 / 3).to(dtype), lambda x: x.to(dtype), x)
    with rejects("truncates"):
        check(lambda x: truncated(x, dtype), lambda x: x.to(dtype), x)
    with rejects("scale"):
        check(lambda x: (x * scale).to(dtype), lambda x: x.to(dtype), x)


def int8(x, divide=torch.div, to_integer=torch.round):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return to_integer(divide(x.float(), scale)).to(torch.int8), scale


def by_reciprocal(x):
    return int8(x, lambda x, scale: x * (1 / scale))


def test_an_int8_quantiser_may_differ_only_at_a_rounding_boundary():
    x = torch.randn(256, 512).to(BF16)
    assert not torch.equal(by_reciprocal(x)[0], int8(x)[0])
    assert check(by_reciprocal, lambda x: int8(x), x)
    with rejects("truncates"):
        check(lambda x: int8(x, to_integer=torch.trunc), lambda x: int8(x), x)
    with rejects("one step off"):
        check(lambda x: int8(x, lambda x, scale: x / scale * 0.998), lambda x: int8(x), x)


def test_a_given_tolerance_applies_to_small_integers_and_by_output():
    def floored(x):
        return int8(x, to_integer=torch.floor)

    def with_another_scale(x):
        return floored(x)[0], floored(x)[1] * 1.1

    x = torch.randn(8, 64)
    assert check(floored, lambda x: int8(x), x, atol=1)
    assert check(floored, lambda x: int8(x), x, atol={"result[0]": 1})
    with rejects(r"result\[1\]"):
        check(with_another_scale, lambda x: int8(x), x, atol={"result[0]": 1})
    with pytest.raises(ValueError, match=r"names 'q', but the outputs are: result\[0\], result\[1\]"):
        check(floored, lambda x: int8(x), x, atol={"q": 1})


def test_a_tolerance_for_floats_does_not_excuse_a_wrong_index():
    with rejects("is wrong"):
        check(lambda x: x.argmax(1) + 1, lambda x: x.argmax(1), torch.randn(8, 64), atol=1, rtol=0.1)


def rms_norm(x, weight, eps=1e-6):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_norm_may_round_twice_but_not_lean(dtype):
    x, weight = torch.randn(32, 1024).to(dtype), torch.randn(1024).to(dtype)
    assert check(lambda x, weight: rms_norm(x, 1) * weight, rms_norm, x, weight)
    assert check(rms_norm, lambda x, weight: rms_norm(x, 1) * weight, x, weight)
    with rejects("too small on average|is wrong"):
        check(lambda x, weight: rms_norm(x, weight, eps=0.006), rms_norm, x, weight)


def test_the_tolerance_does_not_grow_with_the_kernels_error():
    """A reference that computes in bf16 is sloppy, which must not hide a scale that is 2% off."""

    def chain(x, w):
        return F.silu(x @ w) @ w.T

    x, w = torch.randn(32, 256).to(BF16), (torch.randn(256, 128) / 16).to(BF16)
    assert check(lambda x, w: chain(x.float(), w.float()).to(BF16), chain, x, w)
    with rejects("too large on average"):
        check(lambda x, w: (chain(x.float(), w.float()) * 1.02).to(BF16), chain, x, w)


def test_an_fp32_factor_may_not_be_rounded_because_the_other_has_16_bits():
    def router(x, weight):
        return x.float() @ weight.T

    x, weight = torch.randn(16, 1024).to(BF16), torch.randn(64, 1024)
    assert check(lambda x, weight: router(x.flip(1), weight.flip(1)), router, x, weight)
    with rejects("is wrong"):
        check(lambda x, weight: router(x, weight.to(BF16).float()), router, x, weight)
    with rejects("is wrong"):
        check(lambda x, weight: router(x, weight).to(BF16).float(), router, x, weight)


def test_a_few_results_that_are_all_a_little_off_are_caught():
    def loss(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    logits, target = torch.randn(13, 5000).to(BF16), torch.randint(4096, (13,))
    assert check(lambda logits, target: loss(logits.float(), target).to(BF16), loss, logits, target)
    with rejects("a term is missing"):
        check(lambda logits, target: loss(logits[:, :4608].float(), target).to(BF16), loss, logits, target)


def test_a_quantiser_with_a_wrong_scale_is_caught_against_a_16_bit_reference():
    def quantise(x, levels=127):
        return (x / (x.abs().amax(-1, keepdim=True) / levels)).round().clamp(-127, 127).to(torch.int8)

    x = torch.randn(64, 1000).to(BF16)
    assert check(lambda x: quantise(x.float()), quantise, x)
    for levels in (126, 128):
        with rejects("scale"):
            check(lambda x, levels=levels: quantise(x.float(), levels), quantise, x)


def to_int4(scaled):
    return (scaled.round() + 8).long()


def to_fp4(scaled):
    return torch.bucketize(scaled.abs(), scaled.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])) + 8 * (scaled < 0)


@pytest.mark.parametrize(("encode", "largest"), [(to_int4, 7), (to_fp4, 6)])
def test_packed_values_may_each_break_a_tie_their_own_way(encode, largest):
    def pack(x, scale=lambda x, top: x / (top / largest)):
        codes = encode(scale(x.float(), x.float().abs().amax(-1, keepdim=True))).unflatten(-1, (-1, 8))
        return (codes << 4 * torch.arange(8, device=x.device)).sum(-1).int()

    def by_reciprocal(x):
        return pack(x, lambda x, top: x * (largest / top))

    x = torch.randn(4096, 128).to(BF16)
    assert not torch.equal(by_reciprocal(x), pack(x))
    assert check(by_reciprocal, pack, x)
    with rejects("is wrong"):
        check(lambda x: pack(x, lambda x, top: x / (top / largest) * 0.998), pack, x)


def test_a_16_bit_scatter_may_round_after_each_term():
    def scatter(x, rows):
        return x.new_zeros(13, 64).index_add_(0, rows, x)

    def one_at_a_time(x, rows):
        out = x.new_zeros(13, 64)
        for term, row in zip(x.flip(0), rows.flip(0), strict=True):
            out[row[None]] += term
        return out

    x, rows = torch.randn(104, 64).half(), torch.arange(104) % 13
    assert check(one_at_a_time, scatter, x, rows)
    with rejects("is wrong"):
        check(lambda x, rows: one_at_a_time(x[1:], rows[1:]), scatter, x, rows)


def test_a_reference_that_looks_values_up_among_themselves_still_gets_the_modelled_tolerance():
    def by_rank(x, weight, dtype=FP32):
        hidden = x.float() @ weight.float()
        ordered = hidden.sort(1).values
        return (ordered.gather(1, torch.searchsorted(ordered, hidden)).to(dtype).float() @ weight.float()).to(BF16)

    example = torch.randn(8, 64).to(BF16), torch.randn(64, 64).to(BF16)
    assert check(lambda x, weight: by_rank(x, weight, BF16), by_rank, *example)
    with rejects("is wrong"):
        check(lambda x, weight: by_rank(x, weight) * 1.03, by_rank, *example)
