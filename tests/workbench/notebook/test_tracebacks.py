import re

import pytest

import workbench as wb
from tests.support import ROW_SUM
from workbench.checking import Checker
from workbench.notebook import load_ipython_extension


@pytest.fixture
def shown(shell, capsys):
    """Runs cells, and returns what the last one shows."""

    def run(*cells):
        for cell in cells:
            capsys.readouterr()
            shell.run_cell(cell, store_history=True)
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)

    return run


def places(output):
    return [(int(cell), int(line)) for cell, line in re.findall(r"Cell In\[(\d+)\], line (\d+)", output)]


def assert_short(output):
    assert not re.search(r"\.py\b|Traceback|worker process", output), output
    assert len(output.splitlines()) <= 15


@pytest.mark.parametrize(
    ("right", "wrong", "command", "headline"),
    [
        ("len(x),", "len(y),", "check(tiled, isolate=False)", "NameError: name 'y'"),
        ("len(x),", "len(y),", "check(tiled, isolate=True)", "NameError: name 'y'"),
        ("len(x),", "len(y),", "trace(tiled)", "NameError: name 'y'"),
        ("x.sum(1)", "x.sum(7)", "check(tiled, isolate=True)", "IndexError: Dimension out of range"),
        ("first + second", "first + third", "assembly(tiled)", "CompilationError: NameError('third"),
        ("first + second", "tl.sum(first, 3)", "assembly(tiled)", "CompilationError: invalid axis 3"),
        # The interpreter runs this, and only the compiler refuses it.
        ("first + second", "first + second + len({})", "check(tiled, isolate=True)", "UnsupportedLanguageConstruct"),
    ],
)
def test_a_mistake_shows_its_message_and_ends_at_the_users_line(shown, right, wrong, command, headline):
    cell = ROW_SUM.strip().replace(right, wrong)
    line = next(number for number, text in enumerate(cell.splitlines(), 1) if wrong in text)
    output = shown(cell, f"wb.{command}")
    assert_short(output)
    assert output.startswith(headline)
    assert (places(output)[0], places(output)[-1]) == ((2, 1), (1, line))


@pytest.mark.parametrize(
    ("command", "headline"),
    [
        ("check(tiled, isolate=False)", "Mismatch: tiled is wrong: out[0, 0]"),
        ("check(tiled, isolate=True)", "Mismatch: tiled is wrong: out[0, 0]"),
        ("sweep(tiled, tokens=1, BLOCK=64, timer=lambda run, config: 1)", "SweepFailed: all 1 configs"),
        ("check(tiled, config=3)", "TypeError: config is int"),
        ("check(row_sum.impl(lambda x: 1), isolate=False)", "TypeError: <lambda>() got an unexpected"),
        ("check(tiled, tensors='absent')", "FileNotFoundError"),
        ("trace(tiled, config=3)", "TypeError"),
        ("bench(tiled, tokens='x')", "ValueError: tokens is 'x'"),
        ("profile(3)", "TypeError: got 3"),
        ("adopt(3, 4)", "TypeError: launcher is int"),
        ("show_source(3)", "TypeError: kernel is int"),
    ],
)
def test_a_verdict_or_a_bad_argument_shows_only_the_call(shown, cache, command, headline):
    output = shown(ROW_SUM.replace("first + second", "first - second"), f"wb.{command}")
    assert_short(output)
    assert output.startswith(headline)
    assert places(output) == [(2, 1)]


def test_tb_has_every_frame(shown):
    assert "_check.py" in shown("import workbench as wb", "wb.check(3)", "%tb")


def test_a_bug_of_ours_keeps_its_traceback(shown, monkeypatch):
    monkeypatch.delattr(Checker, "machine")
    output = shown(ROW_SUM, "wb.check(tiled, isolate=False)")
    assert all(text in output for text in ("Traceback", "_worker.py", "AttributeError"))


@pytest.mark.parametrize("cell", ["1 / 0", "import json; json.loads('{')", "x = = 1", "eval('x = = 1')"])
def test_other_errors_are_left_alone(shell, shown, cell):
    ours = shown(cell)
    shell.set_custom_exc((), None)
    assert "Error" in ours
    assert ours == shown(cell).replace("In[2]", "In[1]")


def test_an_earlier_handler_keeps_its_exceptions(shell, shown):
    shell.set_custom_exc((KeyError,), lambda *_, tb_offset: print("handled"))
    load_ipython_extension(shell)
    assert shown("import workbench as wb", "wb.ops['absent']") == "handled\n"
    assert_short(shown("wb.check(3)"))


def test_a_launch_on_cpu_tensors_says_what_to_do(shown):
    output = shown(ROW_SUM, "kernel[(1,)](torch.ones(8), torch.ones(4), 8, 4, 4, 4, 4)")
    assert_short(output)
    assert re.search(r"use wb\.check\(implementation\)|move it with \.cuda\(\)", output)


def test_outside_a_notebook_the_workers_traceback_follows_the_other_notes(shell):
    shell.run_cell(ROW_SUM.replace("len(x),", "len(y),")).raise_error()
    with pytest.raises(NameError) as caught:
        wb.check(shell.user_ns["tiled"], isolate=True)
    assert [note.split()[:3] for note in caught.value.__notes__] == [["Raised", "by", "tiled"], ["In", "the", "worker"]]
