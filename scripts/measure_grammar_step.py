"""Time a whole grammar step (fill, upload, mask) with `GrammarBatch` and with xgrammar alone. Meant for a GPU.

The tokenizer is gpt2's, padded to `width`. So the mask, the upload and the logits have a current model's size,
but filling does gpt2's work, and the padding is banned at every step. Requests are spread along three JSON
documents and advance by a token a step. The clock runs from an idle GPU to an idle GPU.
"""

import importlib.metadata
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import typer
import xgrammar
from transformers import AutoTokenizer

from scripts._measuring import report
from serving_kernels.grammar import GrammarBatch, GrammarCache

Step = Callable[[], None]
WARM_UP = 5
CPUS = len(os.sched_getaffinity(0))
THREADS: list[int | str] = [*(n for n in (1, 2, 4, 8, 16) if n <= CPUS), "auto"]
DOCUMENTS: list[dict[str, Any]] = [
    {"title": "Replace the worn bearing in pump three", "hours": 12, "blocked": False, "labels": ["night shift"]},
    {"tool": "get_weather", "arguments": {"city": "Lisbon", "days": 3, "metric": True}},
    {"order": 90417, "items": [{"sku": "A-113", "count": 2, "price": 19.5}, {"sku": "K-7", "count": 1, "price": 4.25}]},
]


def schema_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", int: "integer", float: "number", bool: "boolean"}[type(value)]}


class Request:
    """Writes one document over and over."""

    def __init__(self, grammars: GrammarCache, tokenizer: Any, document: dict[str, Any]) -> None:
        self.matcher = grammars.matcher(json_schema=schema_of(document))
        self.tokens, self.position = tokenizer.encode(json.dumps(document)), 0
        for _ in range(random.randrange(len(self.tokens))):
            self.advance()

    def advance(self) -> None:
        assert self.matcher.accept_token(self.tokens[self.position])
        self.position = (self.position + 1) % len(self.tokens)
        if self.position == 0:
            self.matcher.reset()


def with_grammar_batch(matchers: list[xgrammar.GrammarMatcher], logits: torch.Tensor, **options: int) -> Step:
    batch = GrammarBatch(*logits.shape, device=logits.device, **options)
    for row, matcher in enumerate(matchers):
        batch.join(row, matcher)
    return lambda: batch.apply(logits)


class Xgrammar:
    """Its masks are pinned and allocated once, and it never has to look for free or finished rows."""

    def __init__(self, matchers: list[xgrammar.GrammarMatcher], logits: torch.Tensor, backend: str) -> None:
        self.matchers, self.logits = matchers, logits
        self.options = {"vocab_size": logits.shape[1], "backend": backend}
        mask = xgrammar.allocate_token_bitmask(*logits.shape)
        self.host = mask.pin_memory() if logits.is_cuda else mask
        self.device = self.host.to(logits.device)
        self.rows = list(zip(matchers, self.host.split(1), self.device.split(1), logits.split(1), strict=True))

    def per_request(self) -> None:
        for matcher, host, device, logits in self.rows:
            if matcher.fill_next_token_bitmask(host):
                device.copy_(host, non_blocking=True)
                xgrammar.apply_token_bitmask_inplace(logits, device, **self.options)

    def filled_in_a_loop(self) -> None:
        for row, matcher in enumerate(self.matchers):
            matcher.fill_next_token_bitmask(self.host, row)
        self.upload_and_mask()

    def batched(self, threads: int | str) -> Step:
        filler = xgrammar.BatchGrammarMatcher(threads)

        def step() -> None:
            filler.batch_fill_next_token_bitmask(self.matchers, self.host)
            self.upload_and_mask()

        return step

    def upload_and_mask(self) -> None:
        self.device.copy_(self.host, non_blocking=True)
        xgrammar.apply_token_bitmask_inplace(self.logits, self.device, **self.options)


def measure(
    methods: dict[str, Step], requests: list[Request], logits: torch.Tensor, steps: int
) -> dict[str, list[float]]:
    """Microseconds. All methods take each step, in a new order, and must give the same logits."""
    synchronize = torch.cuda.synchronize if logits.is_cuda else torch.cpu.synchronize
    unmasked, times = torch.randn_like(logits), {name: list[float]() for name in methods}
    for step in range(WARM_UP + steps):
        expected = None
        for name in random.sample(list(methods), len(methods)):
            logits.copy_(unmasked)
            synchronize()
            start = time.perf_counter()
            methods[name]()
            synchronize()
            times[name].append((time.perf_counter() - start) * 1e6)
            expected = logits.clone() if expected is None else expected
            assert torch.equal(logits, expected), f"{name} disagrees at step {step}"
        assert logits.isinf().any(1).all()
        for request in requests:
            request.advance()
    return {name: samples[WARM_UP:] for name, samples in times.items()}


def spread(samples: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(samples)
    return f"{median:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def main(
    rows: int = typer.Option(64, min=1),
    width: int = typer.Option(151_936, min=50_257),
    steps: int = typer.Option(80, min=2),
    xgrammar_backend: str = typer.Option("auto", help="its Triton kernel on a GPU; cuda needs nvcc"),
) -> None:
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    grammars = GrammarCache(tokenizer, vocab_size=width)
    requests = [Request(grammars, tokenizer, DOCUMENTS[row % len(DOCUMENTS)]) for row in range(rows)]
    matchers = [request.matcher for request in requests]
    logits = torch.empty(rows, width, device="cuda" if torch.cuda.is_available() else "cpu")

    methods = {"`GrammarBatch`": with_grammar_batch(matchers, logits)}
    methods["`GrammarBatch`, one thread"] = with_grammar_batch(matchers, logits, max_threads=1)
    # A mask each, so that no method finds its rows already filled or uploaded by another.
    methods["xgrammar, each request on its own"] = Xgrammar(matchers, logits, xgrammar_backend).per_request
    methods["xgrammar, rows filled in a loop"] = Xgrammar(matchers, logits, xgrammar_backend).filled_in_a_loop
    for n in THREADS:
        methods[f"xgrammar's batch filler, `max_threads={n}`"] = Xgrammar(matchers, logits, xgrammar_backend).batched(n)
    times = measure(methods, requests, logits, steps)

    ours = times["`GrammarBatch`"]
    results = [
        {
            "Method": name,
            "us per step": spread(samples, 0),
            "Time relative to `GrammarBatch`": spread([a / b for a, b in zip(samples, ours, strict=True)], 2),
        }
        for name, samples in times.items()
    ]
    setting = f"{rows} requests, {width:,} fp32 logits, {steps} steps"
    report(results, remark=f"Medians [quartiles]; {setting}, xgrammar {importlib.metadata.version('xgrammar')}.")


if __name__ == "__main__":
    typer.run(main)
