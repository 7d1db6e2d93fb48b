"""The page of an assembly: the totals of its kernels, then their source."""

from dataclasses import dataclass, field

from ..common import handles
from ..declaring import label
from ..disassembly import Assembly, Kernel
from ._assembly_source import source_html, source_text
from ._page import Page, count
from ._strips import small_print


@dataclass
class _AssemblyPage(Page):
    assembly: Assembly = field(kw_only=True)

    def text(self) -> str:
        return f"{super().text()}\n{source_text(self.assembly, _distinct(self.assembly))}\n{self._setting()}"

    def html(self) -> str:
        source = source_html(self.assembly, _distinct(self.assembly))
        return f"<div>{super().html()}{source}{small_print(self._setting())}</div>"

    def _setting(self) -> str:
        setting = filter(None, [self.assembly.arch, label(self.assembly.case), label(self.assembly.config)])
        return f"Compiled for {'; '.join(setting)}."


@handles("page", Assembly)
def page(assembly: Assembly) -> Page:
    rows = [{"kernel": kernel.name} | totals(kernel) for kernel in _distinct(assembly)]
    if len(rows) < len(assembly.kernels):
        for row, kernel in zip(rows, _distinct(assembly), strict=True):
            row["launches"] = str(assembly.kernels.count(kernel))
    spills = [
        f"{kernel.name} uses local memory: loads {_widths(kernel.spill_loads)}; stores {_widths(kernel.spill_stores)}."
        for kernel in _distinct(assembly)
        if kernel.spill_loads or kernel.spill_stores
    ]
    return _AssemblyPage(
        f"Assembly of {assembly.name}", [_answer(_distinct(assembly)), rows, *spills], assembly=assembly
    )


def _answer(kernels: list[Kernel]) -> str:
    if not kernels:
        return "It launches no kernel."
    registers = f"{'up to ' * (len(kernels) > 1)}{count(max(kernel.registers for kernel in kernels), 'register')}"
    cost = f"{sum(kernel.instructions for kernel in kernels):,} instructions and {registers} per thread"
    if any(kernel.spill_loads or kernel.spill_stores for kernel in kernels):
        return f"{cost}, with spills to slow local memory: give each thread fewer values to hold."
    return f"{cost}, with no spills."


def totals(kernel: Kernel) -> dict[str, str]:
    return {
        "registers": str(kernel.registers),
        "spill bytes": f"{kernel.spill_bytes:,}",
        "shared bytes": f"{kernel.shared_bytes:,}",
        "instructions": f"{kernel.instructions:,}",
        "global loads": _widths(kernel.loads),
        "global stores": _widths(kernel.stores),
    }


def _widths(counts: dict[int, int]) -> str:
    return ", ".join(f"{number} x {width} B" for width, number in counts.items()) or "none"


def _distinct(assembly: Assembly) -> list[Kernel]:
    return [kernel for index, kernel in enumerate(assembly.kernels) if kernel not in assembly.kernels[:index]]
