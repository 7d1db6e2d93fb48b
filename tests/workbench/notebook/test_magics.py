import sys

import pytest
import torch

import workbench as wb
from serving_kernels.runtime import CudaKernel
from tests.support import DEVICE
from workbench.declaring import fingerprint
from workbench.isolation import dumps, loads
from workbench.notebook import register_in_running_shell

FILL = "__global__ void fill(T* x) {\n  x[threadIdx.x] = VALUE;\n}\n"
TEMPLATE = "template <class E, int N>\n__global__ void __launch_bounds__(32 * (N + 1)) fill(E* x) { *x = N; }\n"


def kernels_of(shell, cell):
    shell.run_cell(cell).raise_error()
    return {name: value for name, value in shell.user_ns.items() if isinstance(value, CudaKernel)}


def test_load_ext_adds_the_magic(shell):
    del shell.magics_manager.magics["cell"]["cuda"]
    shell.run_cell("%load_ext workbench").raise_error()
    assert list(kernels_of(shell, "%%cuda\n__global__ void nothing() {}")) == ["nothing"]


def test_outside_a_shell_ipython_is_not_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "IPython")
    register_in_running_shell()
    assert "IPython" not in sys.modules


def test_every_kernel_is_bound_and_nothing_else(shell, capsys):
    cell = """%%cuda
        // template <class T> __global__ void in_a_comment(T* x) {}
        /* __global__ void in_another() {} */
        #if 0
        __global__ void disabled() {}
        #endif
        #define KERNEL(name) __global__ void name(int* x) { *x = 1; }
        KERNEL(from_a_macro)
        __device__ __noinline__ float helper(float x) { return x * x; }
        extern "C" __global__ void __launch_bounds__((64 + 64), 2) plain(float* x) { *x = helper(*x); }
        namespace outer { namespace { static __global__ void nested(float* x) { *x = 1; } } }
        template <int N = 4> __global__ void with_defaults(float* x) { *x = N; }
    """
    assert kernels_of(shell, cell).keys() == {"from_a_macro", "plain", "nested", "with_defaults"}
    assert "Compiled " in capsys.readouterr().out


def test_macros_are_defaults_that_defines_override(shell):
    fill = kernels_of(shell, "%%cuda -D T=float -D VALUE\n" + FILL)["fill"]
    assert fill.compile() == fill.compile(defines={"T": torch.float32, "VALUE": 1})
    assert fill.compile() != fill.compile(defines={"VALUE": 2})


@pytest.mark.gpu
def test_a_launch_takes_tensors_and_defines(shell):
    shell.push({"value": 3})
    fill = kernels_of(shell, "%%cuda -D T=float -DVALUE={value}\n" + FILL)["fill"]
    floats, integers = torch.zeros(2, device="cuda"), torch.zeros(2, dtype=torch.int32, device="cuda")
    fill.launch(1, 2, floats)
    fill.launch(1, 2, integers, defines={"T": torch.int32, "VALUE": 5})
    assert (floats.tolist(), integers.tolist()) == ([3, 3], [5, 5])


def test_templates_are_bound_as_the_instances_named(shell):
    shell.push({"n": 4})
    kernels = kernels_of(shell, '%%cuda -k "fill<float, {n}>" -k ints=fill<int,COUNT> -D COUNT=2\n' + TEMPLATE)
    assert {name: kernel.name for name, kernel in kernels.items()} == {
        "fill": "fill<float, 4>",
        "ints": "fill<int,COUNT>",
    }
    assert kernels["ints"].compile() != kernels["ints"].compile(defines={"COUNT": 3})


def test_a_kernel_pickles_and_is_known_by_its_source_macros_and_options(shell):
    lines = ["-D VALUE=1", "-D VALUE=1", "-D VALUE=2", "-D VALUE=1 --use_fast_math"]
    first, again, *others = (kernels_of(shell, f"%%cuda -D T=float {line}\n{FILL}")["fill"] for line in lines)
    others.append(kernels_of(shell, f"%%cuda -D T=float -D VALUE=1\n{FILL.replace('= V', '= -V')}")["fill"])
    copy = loads(dumps(first))
    assert fingerprint(first) == fingerprint(again) == fingerprint(copy)
    assert len(set(map(fingerprint, [first, *others]))) == 4
    assert copy.compile() == first.compile()


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("-D T=float\n\n__global__ void kept() {}\n" + FILL, 'cell.cu(5): error: identifier "VALUE"'),
        ("-k fill<void,1>\n__global__ void kept() {}\n" + TEMPLATE, "cell.cu(4): error"),
        ("\n__global__ void kept() {\n  int x;\n", "cell.cu(3): error: the cell ends inside"),
        ("\n" + TEMPLATE, "fill is a template: give its arguments"),
        ("-k fill<int,1> -k fill<int,2>\n" + TEMPLATE, "fill names two kernels"),
        ("-k absent\n__global__ void kept() {}", "no __global__ function of that name"),
        ("\n__global__ void pass() {}", "pass cannot be a name in Python"),
        ("\n__device__ int helper() { return 1; }", "the cell has no __global__ function"),
        ("-D\n" + FILL, "-D: expected one argument"),
        ("-D 4=T\n" + FILL, "must look like NAME=VALUE"),
        ("-k fill<int,\n" + FILL, "-k is 'fill<int,'"),
        ("T=float\n" + FILL, "'T=float' is not an option"),
    ],
)
def test_an_error_is_short_and_changes_no_binding(shell, capsys, cell, said):
    before = kernels_of(shell, "%%cuda\n__global__ void kept() {}")
    assert not shell.run_cell(f"%%cuda {cell}").success
    shown = capsys.readouterr().out
    assert said in shown
    assert "Traceback" not in shown
    assert kernels_of(shell, "") == before


def test_a_cells_kernel_is_checked_in_the_worker(shell):
    kernels_of(shell, "%%cuda -D T=float -D VALUE=2\n" + FILL)

    @wb.op(inputs=lambda: {"x": torch.empty(8)}, writes=["x"])
    def twos(x):
        x.fill_(2)

    shell.run_cell("def launch(x):\n    fill.launch(1, 8, x)").raise_error()
    (outcome,) = wb.check(twos.impl(shell.user_ns["launch"]), isolate=True).outcomes
    assert outcome.status == ("passed" if DEVICE == "cuda" else "compiled")


def test_warnings_are_shown_once(shell, capsys):
    kernels = "".join(f"__global__ void {name}(float* x) {{ *x = twice(*x); }}\n" for name in "ab")
    kernels_of(shell, "%%cuda\n__device__ float twice(float v) { v * 2; }\n" + kernels)
    said = capsys.readouterr().out
    assert said.startswith("Compiled a, b, with warnings:")
    assert said.count("missing return statement") == 1


def test_the_assembly_of_a_cells_kernel_needs_a_launch_and_names_its_defines(shell):
    fill, x = kernels_of(shell, "%%cuda -D T=float -D VALUE=1\n" + FILL)["fill"], torch.zeros(2)
    with pytest.raises(TypeError, match=r"wb\.assembly\(fill\.launch, grid, block"):
        wb.assembly(fill)
    first, second = (wb.assembly(fill.launch, 1, 2, x, defines={"VALUE": value}) for value in (2, 3))
    assert all(f"VALUE={value}" in str(first.diff(second)) for value in (2, 3))
