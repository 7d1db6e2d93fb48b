import json

import pytest
import torch

import workbench as wb
from tests.support import DEVICE
from workbench.commands import compare_generations

STEPS = [[1, 2], [3, 4], [5], [6]]


def generator(clock, milliseconds=(10, 1, 2, 6), steps=STEPS, wrap=list):
    def generate():
        for wait, tokens in zip(milliseconds, steps, strict=False):
            clock.spend(1000 * wait)
            yield wrap(tokens)

    return generate


def test_the_figures_of_known_waits(clock):
    variants = {"old": generator(clock), "new": generator(clock, (20, 0.5, 1, 3), wrap=torch.tensor)}
    result = compare_generations(variants, name="toy", rounds=5)
    rows = result.frame.set_index(["variant", "metric"])
    figures = rows.loc["old", ["mean", "median", "p90", "p99"]]
    assert figures.loc["ttft"].tolist() == [10] * 4
    assert figures.loc["tpot"].tolist() == [2, 2, 3, 3]  # one request takes 1, and the other (1 + 2 + 6) / 3
    assert figures.loc["itl"].tolist() == [2.5, 1.5, 6, 6]  # of 1, 1, 2 and 6
    assert figures.loc["throughput", "mean"] == pytest.approx(6 / 0.019)
    assert rows.loc["new", "ratio"].tolist() == pytest.approx([0.5, 2, 2, 19 / 24.5])
    assert rows.loc["new", "verdict"].tolist() == ["slower", "faster", "faster", "slower"]
    headline, answer, *_, provenance = repr(result).splitlines()
    assert (headline, provenance) == ("Timings of toy", "Measured on GPU (torch 2), 2030-01-01.")
    assert f"generates {result.frame['mean'].iloc[-1]:,.0f} tokens/s" in answer
    assert [trace.x for trace in result.plot().data][:3] == [(10, 20), (2, 1), (1.5, 0.75)]


def test_the_clock_waits_for_tokens_inside_a_list_too(clock):
    class Pending(int):
        def tolist(self):
            clock.spend(500)
            return int(self)

    result = compare_generations({"lazy": generator(clock, (1, 1), wrap=lambda step: list(map(Pending, step)))})
    assert result.timings[0].waits[0] == [2000, 2000]


def test_variants_take_turns_and_their_first_runs_do_not_count(clock):
    order = []

    def variant(name):
        def generate():
            order.append(name)
            for token in (7, 8):
                clock.spend(1e6 if order.count(name) <= 3 else 50)
                yield token

        return generate

    result = compare_generations({name: variant(name) for name in "ab"}, rounds=9)
    assert [timing.waits for timing in result.timings] == [[[50, 50]] * 9] * 2
    assert set(zip(order[::2], order[1::2], strict=True)) == {("a", "b"), ("b", "a")}


def test_other_tokens_are_a_mismatch_unless_compare_allows_them(clock):
    variants = {"old": generator(clock), "short": generator(clock, steps=STEPS[:3])}
    with pytest.raises(wb.Mismatch, match=r"short is wrong: step 3 yields \[\] but should yield \[6\]"):
        compare_generations(variants)
    assert "short yields 5 tokens" in repr(compare_generations(variants, compare=lambda got, expected: None))


def test_a_missing_peer_is_left_out_with_the_reason(clock):
    def peer():
        import no_such_package

        yield from no_such_package.generate()

    result = compare_generations({"peer": peer, "<ours>": generator(clock)}, rounds=5)
    assert "Left out: peer: No module named 'no_such_package'" in repr(result)
    assert set(result.frame.verdict) == {"baseline"}
    assert "<ours>" not in result._repr_html_()
    assert "Left out" in repr(compare_generations({"peer": peer}))


def test_mistakes_are_named(clock):
    lengths = iter([3, 2])
    for variants, said in [
        ([generator(clock)], "must be a dict"),
        ({"a": generator(clock)()}, r"variants\['a'\] is generator but must be a function"),
        ({"a": lambda: STEPS}, "a returned list but must yield"),
        ({"a": generator(clock, [1])}, "at least twice"),
        ({"a": lambda: iter([None, None])}, "a yields None"),
        ({"a": generator(clock, steps=[[1], [2, 3]])}, "2 tokens at step 1"),
        ({"a": lambda: iter(range(next(lengths)))}, "different numbers of tokens when repeated"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            compare_generations(variants)


def test_recordings(clock, lose_the_gpu, tmp_path):
    measured = compare_generations({"a": generator(clock)}, rounds=5)
    lose_the_gpu()
    clock.now = 0.0
    shown = compare_generations({"a": generator(clock)})
    assert (shown.timings, clock.now) == (measured.timings, 0)
    assert "Recorded on GPU" in repr(shown)
    other = compare_generations({"a": generator(clock, (9, 9))})
    assert ("no recorded result" in repr(other), len(other.frame), other.plot().data) == (True, 0, ())

    (path,) = (tmp_path / "recorded").iterdir()
    assert wb.load(path) == [measured]
    document = json.loads(path.read_text())
    document["results"][0]["timings"][0]["counts"].reverse()
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"timings\[0\].counts"):
        wb.load(path)


def test_only_a_gpu_is_timed():
    def generate():
        yield from torch.arange(6, device=DEVICE).view(3, 2)

    result = compare_generations({"a": generate, "b": generate}, rounds=5)
    assert [timing.counts for timing in result.timings] == ([[2, 2, 2]] * 2 if DEVICE == "cuda" else [])
