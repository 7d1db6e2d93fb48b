"""The page that compares two assemblies."""

from collections.abc import Mapping
from typing import Any

from ..common import handles
from ..declaring import label
from ..disassembly import Assembly, AssemblyDiff, Change, Kernel, KernelDiff
from ._assembly import totals
from ._assembly_source import NO_LINE
from ._page import Page, Small, Table

_MAX_CHANGES = 40
_MAX_OPCODES = 6


@handles("page", AssemblyDiff)
def page(diff: AssemblyDiff) -> Page:
    before, after = _setting(diff.before), _setting(diff.after)
    shared = {name: value for name, value in before.items() if name in after and after[name] == value}
    blocks: list[str | Table] = [_answer(diff)]
    for side, assembly, setting in (("before", diff.before, before), ("after", diff.after, after)):
        own = label({name: value for name, value in setting.items() if name not in shared})
        blocks.append(f"{side}: {assembly.name}{', ' if own else ''}{own}")
    for kernel in diff.kernels:
        blocks += [_totals(kernel), *_changes(kernel)]
    names = " and ".join(dict.fromkeys([diff.before.name, diff.after.name]))
    return Page(f"Assembly diff of {names}", [*blocks, Small(f"Both with {label(shared)}." if shared else "")])


def _answer(diff: AssemblyDiff) -> str:
    if all(kernel.before and kernel.after and not kernel.changes for kernel in diff.kernels):
        return "Both compile to the same opcodes."
    before = _costs([kernel.before for kernel in diff.kernels if kernel.before])
    after = _costs([kernel.after for kernel in diff.kernels if kernel.after])
    changes = [
        f"{name} stay at {old:,}" if old == after[name] else f"{name} go from {old:,} to {after[name]:,}"
        for name, old in before.items()
        if old or after[name]
    ]
    return f"{'; '.join(changes).capitalize()}."


def _costs(kernels: list[Kernel]) -> dict[str, int]:
    return {
        "instructions": sum(kernel.instructions for kernel in kernels),
        "registers": max((kernel.registers for kernel in kernels), default=0),
        "spill bytes": sum(kernel.spill_bytes for kernel in kernels),
    }


def _setting(assembly: Assembly) -> dict[str, Any]:
    return {"arch": assembly.arch} | assembly.case | assembly.config


def _totals(diff: KernelDiff) -> Table:
    before, after = (totals(kernel) if kernel else {} for kernel in (diff.before, diff.after))
    title = " / ".join(dict.fromkeys(kernel.name for kernel in (diff.before, diff.after) if kernel))
    return [
        {f"kernel {title}": name, "before": before.get(name, "-"), "after": after.get(name, "-")}
        for name in before or after
    ]


def _changes(diff: KernelDiff) -> list[str | Table]:
    if diff.before is None or diff.after is None:
        return [f"It is launched only {'after' if diff.after else 'before'}."]
    if not diff.changes:
        return ["Every source line has the same opcodes."]
    largest = sorted(diff.changes, key=lambda change: -sum(map(abs, _count_changes(change).values())))[:_MAX_CHANGES]
    rows = [
        {
            "line": f"{change.file}:{change.number}" if change.file else "",
            "source": change.text.strip() if change.file else NO_LINE,
            "before": str(sum(change.before.values())),
            "after": str(sum(change.after.values())),
            "opcodes": _listed(_count_changes(change)),
        }
        for change in diff.changes
        if change in largest
    ]
    left_out = len(diff.changes) - len(rows)
    return [rows, f"{left_out} smaller changes are left out; .changes has all." if left_out else ""]


def _count_changes(change: Change) -> dict[str, int]:
    deltas = {name: change.after.get(name, 0) - change.before.get(name, 0) for name in change.before | change.after}
    return {name: delta for name, delta in deltas.items() if delta}


def _listed(deltas: Mapping[str, int]) -> str:
    """List loads and stores first, since they are usually the reason for changing a config."""
    names = sorted(deltas, key=lambda name: (not name.startswith(("LDG", "STG", "LDL", "STL")), -abs(deltas[name])))
    rest = [f"and {len(names) - _MAX_OPCODES} more"] if len(names) > _MAX_OPCODES else []
    return ", ".join([*(f"{deltas[name]:+} {name}" for name in names[:_MAX_OPCODES]), *rest])
