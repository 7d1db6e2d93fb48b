"""Tiles: a few answers side by side, each a headline with some lines and bars below it."""

from dataclasses import dataclass, field
from html import escape
from typing import Literal

from ._page import microseconds

_TONES = {"good": "#1a9a55", "bad": "#e0443a", "plain": "#8888"}
_BAR_COLOURS = ("#38d", "#999", "#999")


@dataclass
class Tile:
    """`aside` continues the headline in lighter type, and `bars` has names with their microseconds.

    `action` is a button's text, and what a click on it sends.
    """

    name: str
    headline: str
    lines: list[str] = field(default_factory=list)
    tone: Literal["good", "bad", "plain"] = "plain"
    bars: list[tuple[str, float]] = field(default_factory=list)
    action: tuple[str, str] | None = None
    width: int = 1
    aside: str = ""

    def text(self) -> str:
        bars = ", ".join(f"{name} {microseconds(us)} us" for name, us in self.bars)
        return "\n".join(filter(None, [self.headline + self.aside, bars, *self.lines]))

    def html(self, is_live: bool) -> str:
        colour = _TONES[self.tone]
        button = f' <button data-action="{self.action[1]}">{self.action[0]}</button>' if self.action and is_live else ""
        font = "font-size:15px" + f";color:{colour}" * (self.tone != "plain")
        lines = "".join(f'<div style="white-space:pre-wrap">{escape(line)}</div>' for line in self.lines if line)
        box = f"flex:{self.width} 1 0;min-width:200px;margin:4px 8px 4px 0;padding:0 8px;border-left:3px solid {colour}"
        headline = f'<b style="{font}">{escape(self.headline)}</b>{escape(self.aside)}{button}'
        return f'<div class="wb-tile wb-{self.name}" style="{box}"><div>{headline}</div>{self._bars()}{lines}</div>'

    def _bars(self) -> str:
        longest = max((us for _, us in self.bars), default=0)
        return "".join(
            '<div style="display:flex;align-items:center;white-space:nowrap">'
            f'<div style="width:45%;overflow:hidden">{escape(name)}</div>'
            f'<div style="width:{35 * us / longest:.1f}%;height:9px;margin-right:4px;background:{colour}"></div>'
            f"{microseconds(us)}</div>"
            for (name, us), colour in zip(self.bars, _BAR_COLOURS, strict=False)
        )


def tiles_html(tiles: list[Tile], is_live: bool) -> str:
    """Only live tiles have their buttons."""
    inner = "".join(tile.html(is_live) for tile in tiles)
    return f'<div style="display:flex;flex-wrap:wrap;font-size:12px;line-height:17px">{inner}</div>'
