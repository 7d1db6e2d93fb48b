"""The router's scoring functions, in Triton. All of them work in fp32."""

import triton
import triton.language as tl


@triton.jit
def replace_nan(values, replacement):
    return tl.where(values == values, values, replacement)


@triton.jit
def _tanh(x):
    # Near 0 the exp formula suffers cancellation, which a large cap would magnify. The series is exact there in fp32.
    square = x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.3, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def _softplus(z):
    # Rounding 1 + u loses the low bits of a small u. Scaling the log by u / ((1 + u) - 1) corrects that: it is log1p.
    u = tl.exp(-tl.abs(z))
    kept = (1.0 + u) - 1.0
    return tl.maximum(z, 0.0) + tl.where(kept == 0.0, u, tl.log(1.0 + u) * (u / kept))


@triton.jit
def capped(logits, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        logits = SOFTCAP * _tanh(logits / SOFTCAP)
    return logits


@triton.jit
def softmax_terms(z, valid):
    """The largest `z` of each row, and the sum of exp(z - largest)."""
    z = tl.where(valid, z, -float("inf"))
    largest = tl.max(z, 1, keep_dims=True)
    return largest, tl.sum(tl.exp(z - largest), 1, keep_dims=True)


@triton.jit
def score(z, largest, total, SCORING: tl.constexpr):
    """`largest` and `total` are used only by softmax."""
    if SCORING == "softmax":
        scores = replace_nan(tl.exp(z - largest) / total, 0.0)
    elif SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-z))
    else:
        scores = tl.sqrt_rn(_softplus(z))  # tl.sqrt flushes tiny inputs to 0
    return scores
