"""Run a reference as written, and beside it in float64, optionally with the rounding errors that hardware would add.

Every floating-point tensor gets a float64 shadow, and every torch op runs on both. The real tensors keep their dtypes,
so the reference's own casts say where a kernel may round, and all indices and branches are those of the real run.

A shadow holds its value before rounding. The error of storing it in 16 bits is added when the next op computes with it,
so an output's shadow never includes its last rounding, which the comparison allows for by itself.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from serving_kernels.tooling import LightDispatchMode

from ..common import map_tensors, tensors_in

FP32_STEP = 2.0**-23
TF32_STEP = 2.0**-10
# Hopper's tensor cores keep about this much of an fp8 product's running sum.
FP8_ACCUMULATOR_STEP = 2.0**-13
# fp8 kernels move that sum to fp32 after each block of 128 terms, which is as exact as such a product usually gets.
FP8_BLOCK = 128
# How close to a rounding boundary fp32 arithmetic may leave a value undecided, relative to its size.
NEAR_BOUNDARY = 2e-6

# For each matrix product, the positions of its two factors.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_SUMS = {"sum", "nansum", "mean", "cumsum"}
_SCATTERED_SUMS = {"index_add", "scatter_add"}
_SEARCHES = {"bucketize": 0, "searchsorted": 1}  # and the position of the values that are looked up
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_CASTS = {"_to_copy", "copy"}
_MOVES = {
    *("cat", "stack", "clone", "index", "index_select", "index_put", "index_copy", "gather", "scatter", "where"),
    *("masked_fill", "constant_pad_nd", "repeat", "flip", "roll", "tril", "triu", "neg", "_unsafe_view"),
}


@dataclass(frozen=True)
class Arithmetic:
    """The rounding that a kernel is assumed to do, besides that of the reference's own dtypes.

    A step is the distance between neighbouring numbers, relative to their size.
    """

    operand_step: float = 0.0  # of the factors of a matrix product, where an earlier op computed them
    allow_tf32: bool = False
    fp8_terms: float = 0  # how many terms of a product are summed in the short accumulator before they move to fp32


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`values` rounded to `dtype` and widened again."""
    return values.to(dtype).to(values.dtype)


class Shadowed(LightDispatchMode):
    """With a `seed`, each rounding adds a random error. `lean` is +1 or -1 to round every near tie up or down."""

    def __init__(self, arithmetic: Arithmetic, seed: int | None = None, lean: int = 0) -> None:
        super().__init__()
        self._arithmetic, self._seed, self._lean = arithmetic, seed, lean
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # not just copied from the inputs
        self._generators: dict[torch.device, torch.Generator] = {}
        self.quantises = False

    def run(self, function: Callable[[], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """The outputs of `function`: floats as their shadows, and quantised or integer ones as their values."""
        with sdpa_kernel(SDPBackend.MATH), self:  # so that attention's products can be seen
            outputs = function()
        return {name: self._shadow(t) if t.is_floating_point() else t for name, t in outputs.items()}

    def _shadow(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with the tensor's layout, so that views and in-place ops need no handling of their own."""
        storage = tensor.untyped_storage()
        count = storage.nbytes() // tensor.itemsize
        if (whole := self._shadows.get(storage)) is None or len(whole) != count:
            whole = self._shadows[storage] = tensor.as_strided((count,), (1,), 0).to(torch.float64, copy=True)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform between -0.5 and 0.5, as a rounding error is in units of the step."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed or 0)
        generator = self._generators[like.device]
        return torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device) - 0.5

    def _operand(self, tensor: torch.Tensor, is_factor: bool) -> torch.Tensor:
        """The shadow, with the error of rounding it to the tensor's dtype or to what a matrix product takes."""
        values = self._shadow(tensor)
        if self._seed is None or tensor.dtype == torch.float64:
            return values
        step = torch.finfo(tensor.dtype).eps if tensor.itemsize == 2 else 0.0
        if is_factor:
            is_computed = tensor.untyped_storage() in self._computed
            step = max(step, is_computed * self._arithmetic.operand_step, self._arithmetic.allow_tf32 * TF32_STEP)
        if not step:
            return values
        is_exact = (torch.frexp(values).mantissa * 2 / step).frac() == 0
        error = self._noise(values)
        if step == TF32_STEP and tensor.itemsize == 4:
            error += self._noise(values.new_empty(()))  # TF32 truncates, so its errors share a direction
        return torch.where(is_exact, values, values * (1 + step * error))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        floats = [tensor for tensor in tensors_in([args, kwargs]).values() if tensor.is_floating_point()]
        if func.is_view or not floats or torch.Tag.nondeterministic_seeded in func.tags:
            return func(*args, **kwargs)
        if name in _SEARCHES and any(args[_SEARCHES[name]] is tensor for tensor in floats):
            return self._search(func, _SEARCHES[name], args, kwargs)
        is_copy = name in _CASTS or name in _MOVES
        is_computed = not is_copy or any(tensor.untyped_storage() in self._computed for tensor in floats)
        if name in _CASTS or name in _ROUNDINGS:
            result = self._convert(func, name, args, kwargs)
        else:
            result = self._compute(func, name, floats, args, kwargs)
        if is_computed:
            self._computed.update(tensor.untyped_storage() for tensor in tensors_in(result).values())
        return result

    def _search(self, func: Any, position: int, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A look-up in sorted boundaries is how a reference rounds to a format that torch lacks, such as fp4."""
        if bool((torch.isin(args[position], args[1 - position]) | args[position].isnan()).all()):
            return func(*args, **kwargs)  # this only finds values in a list of them, and an error would lose them
        values, boundaries = self._leaning(args[position], False, torch.int64), args[1 - position].double()
        return func(*((boundaries, values) if position else (values, boundaries)), *args[2:], **kwargs)

    def _compute(self, func: Any, name: str, floats: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        for tensor in floats:
            self._shadow(tensor)  # before an in-place op changes it
        wide_args, wide_kwargs = self._widened(name, func, args, kwargs)
        error = self._accumulated(name, floats[0].dtype, wide_args, wide_kwargs)
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if "empty" not in name and any(tensor.is_floating_point() for tensor in outputs.values()):
            for path, wide in tensors_in(func(*wide_args, **wide_kwargs)).items():
                if (real := outputs[path]).is_floating_point() and real.shape == wide.shape:
                    if self._seed is not None and name not in _MOVES and real.dtype != torch.float64:
                        wide = wide * (1 + 2 * FP32_STEP * self._noise(wide)) + error
                    self._store(real, wide)
        return result

    def _store(self, real: torch.Tensor, wide: torch.Tensor) -> None:
        self._shadow(real).copy_(real if is_fp8(real.dtype) else wide)

    def _widened(self, name: str, func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        first = _PRODUCTS.get(name)
        factors = () if first is None else args[first : first + 2]

        def widen(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            values = (
                self._shadow(tensor) if name in _MOVES else self._operand(tensor, any(tensor is f for f in factors))
            )
            return values.clone() if func._schema.is_mutable else values

        def widen_dtype(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

        wide_args, wide_kwargs = map_tensors(widen, (args, kwargs))
        if name in ("_softmax", "_log_softmax"):
            wide_args = (*wide_args[:2], False)  # half_to_float
        return tuple(map(widen_dtype, wide_args)), {key: widen_dtype(value) for key, value in wide_kwargs.items()}

    def _accumulated(self, name: str, dtype: torch.dtype, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | float:
        """An error such as a sum collects in its accumulator, which cancellation does not shrink."""
        if self._seed is None or name not in {*_PRODUCTS, *_SUMS, *_SCATTERED_SUMS} or not args[0].is_floating_point():
            return 0.0
        if name in _SCATTERED_SUMS:  # as with atomics, each term is added in the output's own dtype
            start, source, scatter = args[0], args[3], getattr(torch, name)
            count = scatter(torch.zeros_like(start), *args[1:3], torch.ones_like(source))
            squares = scatter(start.square(), *args[1:3], source.square())
            size = squares.sqrt() + scatter(start, *args[1:4]).abs()
            steps = torch.finfo(dtype).eps * (count - 1).clamp(min=0).sqrt() / 2
            return (steps * size * self._noise(size)).nan_to_num(0, 0, 0)
        if name in _PRODUCTS:
            return self._product_error(*args[_PRODUCTS[name] : _PRODUCTS[name] + 2])
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        add_up = getattr(torch.ops.aten, name)
        squares = add_up(args[0].square(), *args[1:], **kwargs)
        terms = (
            args[0].shape[args[1]] if name == "cumsum" and args[0].dim() else args[0].numel() / max(1, squares.numel())
        )
        size = (squares / max(1, terms) if name == "mean" else squares).sqrt() + add_up(*args, **kwargs).abs()
        return (FP32_STEP * math.sqrt(terms) * size * self._noise(size)).nan_to_num(0, 0, 0)

    def _product_error(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Tensor cores truncate as they add. Besides a random walk that makes a drift, which all elements share.

        The drift is largest when the terms have one sign. The factors are fitted to an H100's errors.
        """
        terms, total = first.shape[-1], first @ second
        size = (first.square() @ second.square()).sqrt() + total.abs()
        one_sided = (first.sign() @ second.sign()).abs()
        walk, drift = size * self._noise(size), total * self._noise(total.new_empty(()))
        error = FP32_STEP * ((math.sqrt(terms) + terms / 32) * walk + (terms / 32 + one_sided / 6) * drift)
        if short := min(terms, self._arithmetic.fp8_terms):
            error += FP8_ACCUMULATOR_STEP * 0.75 * (math.sqrt(short) * walk + one_sided * short / terms * drift)
        return error.nan_to_num(0, 0, 0)

    def _convert(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A cast or a rounding. One that quantises starts from the shadow, and its result is exact from then on."""
        position = int(name == "copy")
        source = args[position]
        target = args[0].dtype if position else kwargs.get("dtype") or source.dtype
        if not (isinstance(source, torch.Tensor) and source.is_floating_point()) or target == torch.bool:
            wide = source
        elif name in _ROUNDINGS or not target.is_floating_point or is_fp8(target):
            wide = self._leaning(source, is_cast=name in _CASTS, target=target)
        else:
            wide = self._operand(source, False) if target.itemsize > source.itemsize else self._shadow(source)
        if name in _ROUNDINGS:
            result = func(*args, **kwargs)
            wide = func.overloadpacket(wide.clone(), *args[1:], **{k: v for k, v in kwargs.items() if k != "out"})
            self._store(result.copy_(wide), wide)
            return result
        if position and target.is_floating_point:
            self._shadow(args[0])
        result = func(*args, **kwargs)
        if wide is not source and (is_fp8(target) or not target.is_floating_point):
            result.copy_(wide)
        if target.is_floating_point and isinstance(wide, torch.Tensor):
            self._store(result, wide)
        return result

    def _leaning(self, source: torch.Tensor, is_cast: bool, target: torch.dtype) -> torch.Tensor:
        """The values to quantise, moved by as much as a kernel's own rounding could move them."""
        values, real = self._operand(source, False), source.double()
        if not values.numel() or (is_cast and bool((rounded(values, target) == values).all())):
            return values  # already quantised, as by an earlier round()
        self.quantises = True
        if not self._lean:
            return values
        size = values.abs().nan_to_num(0, 0, 0)
        # What the reference's own 16-bit intermediates did to the values says what a kernel's may do.
        drift = ((real - values).abs() / size).nan_to_num(0, 0, 0).flatten()[: 2**20].quantile(0.9)
        margin = (NEAR_BOUNDARY + 3 * drift) * size + NEAR_BOUNDARY * size.mean() * (size > 0)
        # Never past the real extremes, where a clamp has stopped them or an index would leave its table.
        return (values + self._lean * margin).clamp(real.nan_to_num(0).min(), real.nan_to_num(0).max())
