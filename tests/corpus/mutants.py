"""Plant one bug at a time in the Triton functions that a launcher runs. Nothing on disk is changed."""

import ast
import contextlib
import copy
import functools
import importlib
import linecache
import random
import re
import sys
from typing import NamedTuple

from triton.runtime.jit import JITFunction

from serving_kernels.runtime import compile_only
from serving_kernels.tooling import autotuning


class Mutant(NamedTuple):
    kind: str
    function: tuple[str, str]  # its module and name
    line: int
    source: str
    others: tuple[tuple[str, str], ...]  # every function that the launcher runs, which must all compile afresh

    def __str__(self):
        return f"{self.kind} in {self.function[1]}, line {self.line}"


def _expression(template, **parts):
    return ast.parse(template.format(**{k: f"({ast.unparse(v)})" for k, v in parts.items()})).body[0]


def _is_call(node, *names):
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _dropped_mask(node, half):
    if _is_call(node, "tl.load", "tl.store"):
        count = 1 if node.func.attr == "load" else 2
        kept = [k for k in node.keywords if k.arg not in ("mask", "other", "boundary_check", "padding_option")]
        if len(node.args) > count or kept != node.keywords:
            yield ast.Call(node.func, node.args[:count], kept)
    elif _is_call(node, "tl.where") and len(node.args) == 3:
        yield node.args[1]


def _bound_off_by_one(node, half):
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE)):
        for template in ("{bound} + 1", "{bound} - 1"):
            yield ast.Compare(node.left, node.ops, [_expression(template, bound=node.comparators[0]).value])


def _wrong_stride(node, half):
    """Kernels that take no strides multiply by a size, whose name is a capital or two."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for side in ("left", "right"):
            if re.fullmatch(r"\w*stride\w*|[A-Z]{1,2}", ast.unparse(getattr(node, side))):
                changed = copy.copy(node)
                setattr(changed, side, _expression("{stride} - 1", stride=getattr(node, side)).value)
                yield changed


def _lost_term(node, half):
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
        yield node.left
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Add, ast.Sub)):
        yield ast.Pass()


def _narrow_accumulator(node, half):
    if _is_call(node, "tl.sum"):
        narrow = _expression(f"{{terms}}.to({half})", terms=node.args[0]).value
        total = ast.Call(node.func, [narrow, *node.args[1:]], node.keywords)
        yield _expression("{total}.to({terms}.dtype)", total=total, terms=node.args[0]).value
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        template = f"{{total}} = ({{total}} + {{term}}).to({half}).to({{term}}.dtype)"
        if re.search(r"acc|sum|^b_|^s$", ast.unparse(node.target)):  # and so not a pointer or an offset
            yield _expression(template, total=node.target, term=node.value)
    elif _is_call(node, "tl.dot") and (len(node.args) > 2 or any(k.arg == "acc" for k in node.keywords)):
        yield _expression(f"{{total}}.to({half}).to(tl.float32)", total=node).value


def _swapped_operands(node, half):
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Sub, ast.Div, ast.FloorDiv, ast.Mod)):
        yield ast.BinOp(node.right, node.op, node.left)
    elif _is_call(node, "tl.where") and len(node.args) == 3:
        yield ast.Call(node.func, [node.args[0], node.args[2], node.args[1]], [])
    elif _is_call(node, "tl.dot"):
        yield ast.Call(node.func, [node.args[1], node.args[0], *node.args[2:]], node.keywords)


KINDS = {
    kind.__name__.strip("_").replace("_", " "): kind
    for kind in (_dropped_mask, _bound_off_by_one, _wrong_stride, _lost_term, _narrow_accumulator, _swapped_operands)
}


def _jit_function(module, name):
    function = vars(importlib.import_module(module))[name]
    while not isinstance(function, JITFunction) and hasattr(function, "arg_names"):  # autotune and heuristics
        function = function.fn
    return function


def _live_lines(impl):
    """The lines of each function that reach the compiled code, so that no bug is planted in a branch that is off."""
    with first_configs(), compile_only("sm_90") as compiled:
        impl.function(**impl.op.inputs())
    located = re.findall(r'loc\("([^"]+)":(\d+)', "".join(kernel._listing().ttir for kernel in compiled))
    live = {}
    for module in [m for name, m in list(sys.modules.items()) if not name.startswith(("triton", "torch"))]:
        lines = {int(line) for path, line in located if path == getattr(module, "__dict__", {}).get("__file__")}
        for node in ast.parse("".join(linecache.getlines(module.__file__))).body if lines else []:
            if isinstance(node, ast.FunctionDef) and lines & set(range(node.lineno, node.end_lineno + 1)):
                live[module.__name__, node.name] = node, lines
    return live


def _source_with(function, old, new):
    changed = copy.deepcopy(function, {id(old): new})
    changed.decorator_list = []
    return ast.unparse(ast.fix_missing_locations(changed))


def mutants_of(impl, per_kind):
    """A seeded sample of each kind. A narrow accumulator is fp16 if the inputs are, and otherwise bf16."""
    half = "tl.float16" if "float16" in re.findall(r"\w+", repr(impl.op.inputs())) else "tl.bfloat16"
    live, sample = _live_lines(impl), []
    for kind, mutate in KINDS.items():
        found = [
            Mutant(kind, name, node.lineno, _source_with(function, node, changed), tuple(live))
            for name, (function, lines) in sorted(live.items())
            for node in ast.walk(function)
            for changed in mutate(node, half)
            if lines & set(range(node.lineno, node.end_lineno + 1))
        ]
        sample += random.Random(0).sample(found, min(per_kind, len(found)))
    return sample


def first_configs():
    return autotuning(lambda kernel, configs: configs[0])


@functools.cache
def _replacements(mutant):
    replacements = {}
    for name in mutant.others:
        original = _jit_function(*name)
        source, scope = mutant.source if name == mutant.function else original.src, {}
        path = f"/no/such/folder/{name[1]}_{len(linecache.cache)}.py"
        linecache.cache[path] = (len(source), None, f"{source}\n".splitlines(keepends=True), path)
        exec(compile(source, path, "exec"), original.fn.__globals__, scope)
        replacements[name] = JITFunction(scope[name[1]], do_not_specialize=original.do_not_specialize)
    return replacements


@contextlib.contextmanager
def planted(mutant):
    """Each function object stays where its callers hold it, and takes on the state of its replacement."""
    originals = {name: vars(_jit_function(*name)) for name in mutant.others}
    try:
        for name, replacement in _replacements(mutant).items():
            _jit_function(*name).__dict__ = vars(replacement)
        with first_configs():  # timing every config of every mutant would take hours
            yield
    finally:
        for name, state in originals.items():
            _jit_function(*name).__dict__ = state


def mutated(impl, mutant):
    launcher = impl.function

    def launch(**inputs):
        with planted(mutant):
            return launcher(**inputs)

    return impl.op.impl(launch, name="mutant")
