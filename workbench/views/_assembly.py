"""The page of an assembly: the totals of its kernels, then their source."""

from dataclasses import dataclass, field

from ..common import handles
from ..declaring import label
from ..disassembly import Assembly, Kernel
from ._assembly_source import source_html, source_text
from ._page import Page


@dataclass
class _AssemblyPage(Page):
    assembly: Assembly = field(kw_only=True)

    def text(self) -> str:
        return f"{super().text()}\n{source_text(self.assembly, _distinct(self.assembly))}"

    def html(self) -> str:
        return f"<div>{super().html()}{source_html(self.assembly, _distinct(self.assembly))}</div>"


@handles("page", Assembly)
def page(assembly: Assembly) -> Page:
    rows = [{"kernel": kernel.name} | totals(kernel) for kernel in _distinct(assembly)]
    if len(rows) < len(assembly.kernels):
        for row, kernel in zip(rows, _distinct(assembly), strict=True):
            row["launches"] = str(assembly.kernels.count(kernel))
    setting = "; ".join(filter(None, [assembly.arch, label(assembly.case), label(assembly.config)]))
    spills = [
        f"{kernel.name} uses local memory: loads {_widths(kernel.spill_loads)}; stores {_widths(kernel.spill_stores)}."
        for kernel in _distinct(assembly)
        if kernel.spill_loads or kernel.spill_stores
    ]
    return _AssemblyPage(f"Assembly of {assembly.name}", [setting, rows, *spills], assembly=assembly)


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
