"""Read and click the tuner's HTML, as a user would."""

import re
from html import unescape


def text_of(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def tab(panel, name):
    return text_of(panel._view.panes[name].value)


def rows(panel):
    """The map's rows from the top, each as a dict of its cells' text by the column's heading."""
    html = panel._view.panes["Map"].value
    headings = [re.sub(r".*=| ▾", "", text) for text in re.findall(r"<th\b[^>]*>(.*?)</th>", html)]
    return {
        unescape(row): dict(zip(headings, map(unescape, re.findall(r"<td[^>]*>(.*?)</td>", cells)), strict=True))
        for row, cells in re.findall(r'<tr data-row="([^"]*)"[^>]*>(.*?)</tr>', html)
    }


def column(panel, size):
    return {row: cells[str(size)] for row, cells in rows(panel).items()}


def click(panel, action, **details):
    panel._output._receive(None, {"action": action, **details}, [])
    return panel.wait(120)


def swept(panel):
    panel.buttons["start"].click()
    return panel.wait(300)


def verdict(panel):
    return repr(panel.wait(120)).splitlines()[1]
