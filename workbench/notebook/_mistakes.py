"""Tell a user's mistake from a bug of ours, and find its message and the user's own lines in a traceback."""

import linecache
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary, TracebackException

import serving_kernels

_OURS = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(serving_kernels.__file__).parent))
_CONTRIBUTED = f"{_OURS[1]}contrib{os.sep}"  # where `workbench new` puts a user's op in a checkout
_TOOLS = re.compile(r"-packages/(torch|triton|numpy|IPython|ipykernel|safetensors|cloudpickle)/|^<")
_TRITON_COMPILER = re.compile(r"/triton/(compiler/\w+|backends/\w+/compiler|runtime/jit)\.py")
# Python raises these in the caller's frame, which is ours if we call a user's function that has the wrong parameters.
_WRONG_CALL = re.compile(r"[\w.<>]+\(\) (got an unexpected|got multiple|got some|missing \d|takes )")
# Triton's compile errors quote the kernel up to the line at fault, which they number from the `def`.
_TRITON_EXCERPT = re.compile(r"at \d+:\d+:\n(.*?)\n *\^(?:\n(.*))?", re.DOTALL)
_ADVICE = {
    "0 active drivers": (
        "Triton found no GPU to launch the kernel on. To run it on CPU tensors:\n"
        "  use wb.check(implementation) or wb.trace(kernel[grid], arguments...),\n"
        "  or launch it inside `with serving_kernels.runtime.interpret():`."
    ),
    "cannot be accessed from Triton (cpu tensor?)": (
        "A kernel on the GPU cannot read a CPU tensor. Make the tensor with device='cuda', or move it with .cuda()."
    ),
}


@dataclass(frozen=True)
class Mistake:
    """What is wrong, the user's frames from the outermost to the innermost, and the conditions it happened under."""

    message: str
    frames: list[FrameSummary]
    notes: list[str]


def as_mistake(error: Exception) -> Mistake | None:
    """Returns None if the error has nothing to do with the workbench, or looks like a bug in it."""
    here = TracebackException.from_exception(error)
    chain = list(_causes(getattr(error, "_worker_traceback", here)))
    stack = [*([] if chain[0] is here else here.stack), *chain[0].stack]
    advice = [text for symptom, text in _ADVICE.items() if symptom in str(error)]
    if not advice and not _is_users_fault(error, stack):
        return None
    frames = [*stack, *(frame for cause in chain[1:] for frame in cause.stack)]
    message = str(error)
    for link in chain:
        if excerpt := _TRITON_EXCERPT.fullmatch(str(link)):
            found = _find_lines(excerpt[1])
            frames += found
            message = excerpt[2] or message if found or link is not chain[0] else str(link)
        elif str(link) not in message and str(link) not in str(error):
            message += f"\nCaused by {next(link.format_exception_only()).rstrip()}"
    notes = [note for note in getattr(error, "__notes__", []) if not note.startswith("In the worker process:")]
    own = {(frame.filename, frame.lineno): frame for frame in frames if _is_users(frame.filename)}
    message = f"{type(error).__name__}: {message}".removesuffix(": ")
    return Mistake("\n".join([message, *advice]), list(own.values()), notes)


def _causes(link: TracebackException | None) -> Iterator[TracebackException]:
    while link is not None:
        yield link
        link = link.__cause__


def _is_users_fault(error: Exception, stack: list[FrameSummary]) -> bool:
    ours = [position for position, frame in enumerate(stack) if _is_ours(frame.filename)]
    if not ours:
        return False
    if any(_is_users(frame.filename) or _TRITON_COMPILER.search(frame.filename) for frame in stack[ours[0] :]):
        return True
    is_deliberate = (stack[ours[-1]].line or "").startswith("raise ")
    # In the very function that the user called, a TypeError comes from an argument.
    is_bad_argument = isinstance(error, TypeError) and (len(ours) == 1 or bool(_WRONG_CALL.match(str(error))))
    return is_deliberate or is_bad_argument or isinstance(error, OSError)


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OURS) and not filename.startswith(_CONTRIBUTED)


def _is_users(filename: str) -> bool:
    """An installed library counts as the user's code, unless it is one of the tools that run a kernel."""
    if filename.startswith("<ipython-input"):
        return True
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (_is_ours(filename) or is_standard or _TOOLS.search(filename))


def _find_lines(excerpt: str) -> list[FrameSummary]:
    """Find the excerpt's last line in the newest cell or file that has it. Triton has put them in the line cache."""
    wanted = [line.strip() for line in excerpt.split("\n")]
    for filename in reversed(list(linecache.cache)):
        lines = [line.strip() for line in linecache.getlines(filename)] if _is_users(filename) else []
        for end in range(len(lines), len(wanted) - 1, -1):
            if lines[end - len(wanted) : end] == wanted:
                return [FrameSummary(filename, end, "")]
    return []
