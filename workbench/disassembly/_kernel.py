"""Join one kernel's IR, PTX and SASS by source line."""

from collections import defaultdict

from serving_kernels.runtime import Compiled
from serving_kernels.tooling import parse_arch

from . import _ir, _ptx, _sass
from ._files import NO_SOURCE, Files, Frame, SourceLine
from ._result import FORMS, Kernel, Line


def read_kernel(compiled: Compiled) -> Kernel:
    assert compiled._listing is not None
    listing = compiled._listing()
    files = Files(listing.sources, is_python=bool(listing.ttir))
    disassembly = _sass.disassembled(listing.cubin, listing.symbol, parse_arch(compiled.arch))
    stacks = _ptx.stacks(listing.ptx, _ir.frames_in(listing.ttgir))
    found: dict[SourceLine, dict[str, list[str]]] = defaultdict(lambda: {form: [] for form in FORMS})

    def add(form: str, text: str, stack: list[Frame]) -> SourceLine:
        places = files.places(stack)
        for place in reversed(places):  # a line that only calls a helper also gets a row, before the helper's
            row = found[place]
        row[form].append(text)
        return places[0]

    for number, text in _ptx.instructions(listing.ptx, listing.symbol):
        add("ptx", text, stacks[number])
    for text, stack in _ir.operations(listing.ttgir):
        add("ir", text, stack)
    sass_listing, located = [], []
    for text, ptx_line, labels in disassembly.instructions:
        file, number = add("sass", text, stacks.get(ptx_line, []))
        located.append((text, file, number))
        sass_listing += [f"{label}:" for label in labels]
        sass_listing.append(f"    {text:<64} // {file}:{number}" if file else f"    {text}")

    order = [*dict.fromkeys(file for file, _ in found if file), NO_SOURCE[0]]
    lines = [
        Line(file, number, files.sources.get(file, {}).get(number, ""), *map(tuple, found[file, number].values()))
        for file, number in sorted(found, key=lambda place: (order.index(place[0]), place[1]))
    ]
    sass = [instruction.text for instruction in disassembly.instructions]
    return Kernel(
        name=compiled.name,
        language="triton" if listing.ttir else "cuda",
        registers=disassembly.registers,
        spill_bytes=disassembly.stack_bytes,
        shared_bytes=disassembly.static_shared_bytes,
        instructions=len(sass),
        loads=_sass.by_width(sass, "LDG", "LDGSTS", "LD"),
        stores=_sass.by_width(sass, "STG", "ST"),
        spill_loads=_sass.by_width(sass, "LDL"),
        spill_stores=_sass.by_width(sass, "STL"),
        lines=tuple(lines),
        sources={file: files.sources[file] for file in order if file},
        ttir=_ir.without_folders(listing.ttir, files),
        ttgir=_ir.without_folders(listing.ttgir, files),
        ptx=_ptx.without_folders(listing.ptx, files),
        sass="\n".join(sass_listing),
        _instructions=tuple(located),
    )
