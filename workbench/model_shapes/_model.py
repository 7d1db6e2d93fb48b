"""What the workbench knows about one model."""

from typing import Any, NamedTuple, Self

from serving_kernels.tooling import Rule


class Quantization(NamedTuple):
    """How a checkpoint stores the weights of its routed experts.

    method: the config's `quant_method`, such as "fp8", "gptq", "awq", "compressed-tensors" or "mxfp4".
    dtype: the type of one weight, such as "fp8", "fp4" or "int4". None if the config does not give a single one.
    block: the outputs and inputs that share a scale, where -1 means all. None if the config does not say.
    """

    method: str
    dtype: str | None = None
    block: tuple[int, int] | None = None


class _Shapes(NamedTuple):
    experts: int
    biased: bool
    rule: Rule
    shared_experts: int
    hidden: int
    vocab: int


class Model(_Shapes):
    """The shapes of a mixture-of-experts model.

    biased: whether a bias is added to the scores when choosing experts.
    rule: the plain arguments of `topk_route`, as in `sk.topk_route(logits, **model.rule._asdict())`.
    hidden: the width of the rows that the routed experts take and return.
    intermediate: the width between a routed expert's two products.
    activation: "silu", "gelu", "gelu_tanh", "gpt_oss", or the name of another one.
    quantization: how the routed experts' weights are stored, or None if they are not quantised.

    A model is a tuple of its first six fields, and unpacks, compares and hashes as that tuple. The last three are
    attributes only, like the later fields of `os.stat_result`.
    """

    intermediate: int | None = None
    activation: str | None = None
    quantization: Quantization | None = None

    def __new__(
        cls,
        experts: int,
        biased: bool,
        rule: Rule,
        shared_experts: int,
        hidden: int,
        vocab: int,
        intermediate: int | None = None,
        activation: str | None = None,
        quantization: Quantization | None = None,
    ) -> Self:
        model = super().__new__(cls, experts, biased, rule, shared_experts, hidden, vocab)
        vars(model).update(intermediate=intermediate, activation=activation, quantization=quantization)
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a model is read-only: use model._replace({name}=...)")

    def __repr__(self) -> str:
        return f"Model({', '.join(f'{name}={value!r}' for name, value in (self._asdict() | vars(self)).items())})"

    def _replace(self, **changes: Any) -> Self:
        fields = self._asdict() | vars(self)
        if unknown := changes.keys() - {*self._fields, *Model.__annotations__}:
            raise ValueError(f"a model has no field {', '.join(sorted(unknown))}")
        return type(self)(**fields | changes)

    __replace__ = _replace
