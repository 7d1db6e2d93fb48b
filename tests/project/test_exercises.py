"""The notebooks' exercises, done as their text says: with the answer that is given, and with plausible wrong ones."""

import contextlib
import io
import os
import re
import sys
from unittest import mock

import nbformat
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from serving_kernels import runtime
from tests.support import ROOT

pytestmark = pytest.mark.no_gpu  # a reader without a GPU must see recorded results


class Lesson:
    """A notebook, whose cells are named by a part of their source. The first cell that has that part is meant."""

    def __init__(self, number, shell):
        (path,) = (ROOT / "notebooks").glob(f"{number:02}_*.ipynb")
        cells = nbformat.read(path, 4).cells
        self.cells = [cell.source for cell in cells if cell.cell_type == "code"]
        self.text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
        self.shell = shell

    def execute(self, source):
        """Return what the code prints, followed by the text of its value."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            result = self.shell.run_cell(source)
        result.raise_error()
        return printed.getvalue() + ("" if result.result is None else repr(result.result))

    def run(self, *parts, edits=None):
        """Run the cells, with each of `edits` made in the first, and return the output of the last."""
        sources = [next(cell for cell in self.cells if part in cell) for part in parts]
        for old, new in (edits or {}).items():
            assert old in sources[0]
            sources[0] = sources[0].replace(old, new)
        return [self.execute(source) for source in sources][-1]

    def quoted(self, part):
        """The code that the text gives, as a block or within a sentence."""
        found = re.findall(r"(?s)```\w+\n(.*?)\n```|`([^`\n]+)`", self.text)
        return next(code for block, inline in found if part in (code := block or inline))


@contextlib.contextmanager
def opened(number, folder):
    """A new kernel for the notebook, in a folder that holds the recordings."""
    if not (folder / "recorded").exists():
        (folder / "recorded").symlink_to(ROOT / "notebooks" / "recorded")
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), ipython_dir=str(folder))
    shell.display_formatter.active_types = []
    shell.display_formatter.ipython_display_formatter.enabled = False
    wb.load_ipython_extension(shell)
    try:
        with contextlib.chdir(folder), mock.patch.dict(os.environ), torch.enable_grad():
            yield Lesson(number, shell)
    finally:
        shell.cleanup()
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main
        runtime.reload_tables()


@pytest.fixture
def lesson(request, tmp_path):
    """The notebook whose number starts the test's name, with its imports run."""
    with opened(int(request.node.name.split("_")[1]), tmp_path) as notebook:
        notebook.run("import workbench")
        yield notebook


@pytest.fixture
def sum_reduce_restored():
    with mock.patch.dict(wb.ops["sum_reduce"].impls):
        yield


ROW_SUM = "def row_sum(", "def row_sum_kernel", "def tiled"


def test_1_the_rounded_down_grid_can_be_mended(lesson):
    assert "the last 44 columns" in lesson.run(*ROW_SUM, "def rounded_down")
    old, quick = lesson.quoted("hidden // BLOCK"), {"(rounded_down)": "(rounded_down, tokens=3, hidden=300)"}
    assert "no mismatch" in lesson.run("def rounded_down", edits=quick | {old: lesson.quoted("triton.cdiv(hidden")})
    assert "is wrong" in lesson.run("def rounded_down", edits=quick | {old: "round(hidden / BLOCK)"})


def test_1_a_bf16_sum_is_wrong_in_scattered_places_and_undoing_it_brings_the_timings_back(lesson):
    edits = {"[BLOCK], tl.float32)": "[BLOCK], tl.bfloat16)", ".to(tl.float32)": ""}
    lesson.run(*ROW_SUM)
    with pytest.raises(wb.Mismatch, match=r"(?s)errors are small.*pattern: (scattered|\d+ columns between)"):
        lesson.run("def row_sum_kernel", "wb.check(tiled)", edits=edits)
    assert "no recorded result" in lesson.run("before = wb.bench")
    lesson.run("before.plot()")
    assert "Recorded on NVIDIA" in lesson.run("def row_sum_kernel", "before = wb.bench")


def test_1_every_config_has_recorded_times(lesson):
    # The recording is found whole, so there is no need to compile all of its configs here.
    lesson.run(*ROW_SUM)
    lesson.run("sweep = wb.sweep", edits={"(tiled)": "(tiled, BLOCK=128, num_warps=4)"})

    def worst_slowdown(output):
        times = re.findall(r"([\d.]+) us, against +([\d.]+) us", output)
        assert len(times) == 3
        return max(float(own) / float(fastest) for own, fastest in times)

    assert worst_slowdown(lesson.run("def show_config")) > 2
    assert worst_slowdown(lesson.execute(lesson.quoted("show_config("))) < 1.1
    for config in wb.grid(**lesson.shell.user_ns["tiled"].space):
        worst_slowdown(lesson.execute(f"show_config(**{config})"))
    assert "no time" in lesson.execute("show_config(BLOCK=100, num_warps=4)")


FINISH = "def finish(", "def finish_kernel", "def loses_weights"


def test_2_both_planted_bugs_can_be_mended(lesson):
    assert "the last 2 rows" in lesson.run(*FINISH)
    body = "return sk.Routing(weights, mapped_and_masked_ids(weights, ids, to_physical, live_tokens), ids)"
    assert "no mismatch" in lesson.run("def loses_weights", edits={body: lesson.quoted("return one_launch")})
    assert "logical_ids[0, 0]" in lesson.run("def captures_late")
    assert "no mismatch" in lesson.run("def captures_late", edits={"logical_ids = ids": lesson.quoted("= ids.clone()")})
    assert "is wrong" in lesson.run("def captures_late", edits={"logical_ids = ids": "logical_ids = ids[:]"})


def test_2_the_shared_expert_needs_both_masks(lesson):
    lesson.run(*FINISH, "def finish_shared")
    answer = lesson.quoted("rows * 9 + 8").replace("\n", "\n    ")

    def attempt(code):
        return lesson.run("def shared_kernel", edits={"# Store the ninth column here.": code})

    assert "no mismatch" in attempt(answer)
    assert "is wrong" in attempt("")
    for old, new in (("tl.where(live, 256, -1)", "256"), ("), inside)", "))"), ("), inside)", "), live)")):
        assert "is wrong" in attempt(answer.replace(old, new))


@pytest.mark.usefixtures("sum_reduce_restored")
def test_3_the_answers_agree_with_the_machine_code_and_the_recorded_sweep(lesson):
    lesson.run('wb.ops["sum_reduce"]', "%%cuda")
    lesson.run("def vectorised", edits={"wb.check(unrolled, vectorised)": ""})
    assert lesson.execute(lesson.quoted("top_k=4")).endswith(lesson.quoted("{16: 4}"))

    # As in notebook 1, one config is enough to find the whole recording.
    lesson.execute("figure = " + lesson.quoted("wb.sweep(").replace("PACKS", "THREADS=64, PACKS"))
    (heat,) = lesson.shell.user_ns["figure"].data
    slowdowns = dict(zip(heat.y, heat.z, strict=True))
    narrow, wide = (slowdowns[f"THREADS={threads}, PACKS=1, STREAM=False, PDL=False"] for threads in (64, 256))
    assert wide[0] > 1.1 * narrow[0]
    assert max(large for _, large in heat.z if large) < 1.05


def test_4_the_shares_are_those_of_the_unpacked_masks(lesson):
    lesson.run("def masks_along", "schema = {", "allowed = theirs", "def sector_shares")
    names = lesson.shell.user_ns
    counts = names["allowed"][:, :-1].reshape(-1, 16).sum(1)  # gpt2 has one token past its last whole sector
    kinds = {"skip": counts == 16, "overwrite": counts == 0, "blend": counts % 16 > 0}
    assert names["sector_shares"](names["masks"]) == {k: round(100 * float(v.float().mean())) for k, v in kinds.items()}
    with pytest.raises(TypeError, match="must be packed"):
        lesson.execute("sector_shares(allowed)")

    def blended(output):
        return int(re.search(r"'blend': (\d+)", output)[1])

    hint = {"yes|no": lesson.quoted("[a-m ]+"), '"yes"': lesson.quoted("a big black bag")}
    assert blended(lesson.run("pattern, sample")) < 5
    assert blended(lesson.run("pattern, sample", edits=hint)) > 20
    assert blended(lesson.execute(lesson.quoted("[a-z ]+"))) > 90
    with pytest.raises(ValueError, match="does not allow"):
        lesson.run("pattern, sample", edits={"yes|no": "[a-m ]+"})


def test_6_padding_leaves_the_real_tokens_alone(lesson):
    lesson.run("def layer", "def randomised", "deepseek.bfloat16()")
    answer = lesson.quoted("padded = ")
    assert lesson.execute(answer) == "the padding is NaN: True\n"
    with pytest.raises(AssertionError, match="not close"):
        lesson.execute(answer.replace("[12]", "[4]"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


NEW_OP = "import workbench", "def new_op", "def current_op", "def edit_once"


def test_7_the_readers_work_survives_a_restart_and_a_second_run(tmp_path):
    def run_up_to_the_kernel(lesson):
        lesson.run(*NEW_OP, 'edit_once("reference.py"', 'edit_once("triton_impl.py"')

    def files():
        return {path: path.read_text() for path in (tmp_path / "my_ops").rglob("*.py")}

    swish = tmp_path / "my_ops" / "swish"
    with opened(7, tmp_path) as lesson:
        run_up_to_the_kernel(lesson)
        test = "import swish.test_swish\nswish.test_swish.test_an_example()"
        with pytest.raises(AssertionError):
            lesson.execute(test)
        edit(swish / "test_swish.py", "assert result.tolist() == [[2.0, -4.0, 1.0]]", lesson.quoted("pytest.approx"))
        del sys.modules["swish.test_swish"]
        lesson.execute(test)
        del sys.modules["swish.test_swish"]

    # These edits bring back the very text that the notebook replaces.
    edit(swish / "reference.py", "wide * torch.sigmoid(factor * wide)", "wide * factor + 1")
    edit(swish / "triton_impl.py", "values * tl.sigmoid(factor * values)", "values * factor + 1")
    before = files()
    with opened(7, tmp_path) as lesson:
        run_up_to_the_kernel(lesson)
    assert files() == before


def test_7_softcap(lesson, tmp_path):
    lesson.run(*NEW_OP[1:3])
    lesson.execute(lesson.quoted('new_op("softcap")'))
    folder, check = tmp_path / "my_ops" / "softcap", lesson.quoted('current_op("softcap")')
    edit(folder / "reference.py", "wide * factor", lesson.quoted("torch.tanh"))
    edit(folder / "triton_impl.py", "values * factor", lesson.quoted("tl.sigmoid").replace("2 * values", "values"))
    with pytest.raises(wb.Mismatch):
        lesson.execute(check)
    edit(folder / "triton_impl.py", "sigmoid(values", "sigmoid(2 * values")
    assert "no mismatch" in lesson.execute(check)


REFUSAL = 'raise wb.Unsupported("not this one")\n    '
# For each kernel: its op, the reader's own right answers, and answers that only look right.
BUGS = {
    "add_kernel": (
        "add_residual",
        [{"columns, total)": "columns, total, mask=columns < hidden)"}],
        [
            {"columns, total)": "columns, total, columns <= hidden)"},
            {"32": "8"},
            {"add_kernel[": f"{REFUSAL}add_kernel["},
            {"add_kernel[": f"if len(residual) % 32: {REFUSAL}add_kernel["},
        ],
    ),
    "sum_kernel": (
        "sum_slots",
        [{"x.dtype.element_ty": "tl.float32"}],
        [
            {"x.dtype.element_ty": "tl.float16", "+ columns)\n    tl": "+ columns).to(tl.float16)\n    tl"},
            {"x + slot *": "x + (SLOTS - 1 - slot) *"},
        ],
    ),
    "best_kernel": (
        "best_expert",
        [{"other=0.0": 'other=float("-inf")'}],
        [{"other=0.0": "other=-1.0"}, {"other=0.0": "other=-1e30"}, {"tl.argmax(row, 0)": "tl.argmax(row, 0) % 6"}],
    ),
    "divide_kernel": (
        "apply_temperature",
        [{"](logits,": "](logits.contiguous(),"}],
        [{"out = logits": f"if not logits.is_contiguous(): {REFUSAL}out = logits"}],
    ),
    "count_kernel": (
        "count_load",
        [{"chosen < experts": "(chosen != -1) & (chosen < experts)"}],
        [{"chosen < experts": "chosen >= 0"}, {"chosen < experts": "(chosen > 0) & (chosen < experts)"}],
    ),
    "ban_kernel": (
        "ban_tokens",
        [{"(word & (1 << bits)) > 0": "(word >> bits) & 1 == 1"}],
        [{"> 0": ">= 0"}, {"> 0": "== 1"}, {"(word & (1 << bits)) > 0": "((word & (1 << bits)) > 0) | (bits == 31)"}],
    ),
}


@pytest.mark.parametrize("kernel", BUGS)
def test_8_only_a_right_answer_is_solved_and_the_next_cells_still_run(lesson, kernel):
    op, right, wrong = BUGS[kernel]
    lesson.run(f"def {op}(")
    for edits in [{}, *wrong]:
        assert lesson.run(f"def {kernel}", edits=edits).startswith("Not solved"), edits
    for edits in right:
        assert lesson.run(f"def {kernel}", edits=edits).startswith("Solved"), edits
    own, solution = (index for index, cell in enumerate(lesson.cells) if f"def {kernel}" in cell)
    outputs = [lesson.execute(cell) for cell in lesson.cells[own + 1 : solution + 1]]
    assert outputs[-1].startswith("Solved")


def test_9_the_answer_is_the_best_limit_for_the_recorded_prefill(lesson):
    (path,) = (ROOT / "notebooks" / "recorded").glob("loop_experts-graphs-*.json")
    (lesson.shell.user_ns["with_loop"],) = wb.load(path)

    def improvable(setting):
        return re.findall(r"(\w+) +\d+ tokens.*but could", lesson.run("largest =", edits={"largest = 128": setting}))

    assert improvable(lesson.quoted("largest = ")) == ["decode"]
    for largest in (0, 128, 4096):
        assert {*improvable(f"largest = {largest}")} == {"prefill", "decode"}


def test_10_the_broken_config_is_named_and_the_quantiser_can_be_mended(lesson):
    with pytest.raises(wb.Mismatch, match="STEP=32"):
        lesson.run("def product_kernel", edits={"range(0, K, STEP)": lesson.quoted("K - 32")})
    hasty = "return (x * (127 / x.abs().amax(1, keepdim=True))).to(torch.int8)"
    answer = lesson.quoted(".round()")
    assert "no mismatch" in lesson.run("def hasty", edits={hasty: answer})
    assert "is wrong" in lesson.run("def hasty", edits={hasty: answer.replace(".round()", ".add(0.5)")})


def test_11_a_capacity_multiplies_the_traffic_as_the_answer_says(lesson):
    lesson.run("def route(", "kernels_us =")
    lesson.run("def project(", edits={"(8, 16, 32, 64, 160, 320)": "()"})
    few, many = map(float, re.findall(r"([\d.]+) times", lesson.execute(lesson.quoted("times the traffic"))))
    assert (few, many) == pytest.approx((1.6, 40), rel=0.05)


def test_12_rows_that_share_their_random_numbers_are_caught(lesson):
    lesson.run("def probabilities(")
    assert "no mismatch" in lesson.run("def race_kernel", "def new_seed")
    with runtime.compile_only() as compiled:
        lesson.execute("race(*(tensor.to('meta') for tensor in example))")
    assert [kernel.name for kernel in compiled] == ["race_kernel"]
    with pytest.raises(wb.Mismatch, match="they may share their random numbers"):
        lesson.run("def race_kernel", "def new_seed", edits={lesson.quoted("row * vocab"): "tokens"})
