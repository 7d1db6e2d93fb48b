"""How often `wb.bench` sees a difference that is not there, and how often it finds one of 5%. Needs a GPU."""

import collections
import statistics
from typing import Any

import torch
import typer

import workbench as wb
from scripts._measuring import report, require_gpu
from serving_kernels.moe.reduce import cuda_impl


def inputs(tokens: int) -> dict[str, Any]:
    rows = tokens + tokens // 18  # the launch's own cost does not grow, so this is about 5% more time
    x = torch.randn(rows, 8, 7168, dtype=torch.bfloat16)
    return {"x": x, "out": torch.empty(rows, 7168, dtype=torch.bfloat16), "tokens": tokens}


def first_rows(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], inputs: dict[str, Any]) -> None:
    wb.assert_close(got["out"][: inputs["tokens"]], expected["out"][: inputs["tokens"]])


@wb.op(inputs=inputs, writes=["out"], cases=wb.grid(tokens=[4, 256]), compare=first_rows, repeatable=False)
def reduce(x: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
    out.copy_(x.sum(1))


@reduce.impl
def kernel(x: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
    cuda_impl.sum_reduce(x[:tokens], out[:tokens], 1.0)


itself = reduce.impl(kernel.function, name="itself")


@reduce.impl
def slowed(x: torch.Tensor, out: torch.Tensor, tokens: int) -> None:
    kernel.function(x, out, len(x))


def summary(name: str, tokens: int, results: list[Any]) -> dict[str, str]:
    us, ratio = (statistics.median(getattr(row, field) for row in results) for field in ("us", "ratio"))
    longer = f" given {tokens + tokens // 18} tokens, which takes {1 / ratio - 1:.1%} longer"
    verdicts = collections.Counter(row.verdict for row in results)
    return {
        "Comparison": "against itself" + (longer if name == "slowed" else f", {tokens} tokens"),
        "Time per call": f"{us:.2f} us",
        "Verdicts": ", ".join(f"{count} *{verdict}*" for verdict, count in verdicts.most_common()),
    }


def main(runs: int = 100) -> None:
    require_gpu()
    rows = collections.defaultdict(list)
    for _ in range(runs):
        for tokens, others in ((4, [itself]), (256, [itself, slowed])):
            bench = wb.bench(kernel, *others, peers=False, isolate=False, tokens=tokens)
            for row in bench.frame.query("impl != 'kernel'").itertuples():
                rows[row.impl, tokens].append(row)
    report([summary(name, tokens, results) for (name, tokens), results in rows.items()])


if __name__ == "__main__":
    typer.run(main)
