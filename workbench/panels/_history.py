"""The versions of each implementation that the tuner has seen, and what it found out about them."""

import time
from dataclasses import dataclass, field

from ..declaring import label
from ..views import Page, microseconds, source_diff
from ._choices import Selection
from ._watcher import Code


@dataclass(frozen=True)
class Result:
    """`config` includes the incumbent's values."""

    verdict: str
    us: float | None
    case: str
    config: str


@dataclass
class Version:
    """One state of an implementation's code. `results` has an entry for each selection that was checked."""

    number: int
    fingerprint: str
    source: str
    clock: str
    results: dict[tuple[str, str], Result] = field(default_factory=dict)

    def result_at(self, selection: Selection) -> Result | None:
        return self.results.get(_key(selection))

    def note(self, selection: Selection, result: Result) -> None:
        self.results.pop(_key(selection), None)  # the latest comes last
        self.results[_key(selection)] = result


def _key(selection: Selection) -> tuple[str, str]:
    return label(selection.case), label(selection.config)


class History:
    def __init__(self) -> None:
        self._versions: dict[str, list[Version]] = {}

    def add(self, code: Code) -> list[Version]:
        """Start a new version, unless the code does the same as the last one. Returns the versions up to this one."""
        versions = self._versions.setdefault(code.impl.name, [])
        if versions and versions[-1].fingerprint == code.fingerprint:
            versions[-1].source = code.source  # its comments may differ
        else:
            versions.append(Version(len(versions) + 1, code.fingerprint, code.source, time.strftime("%H:%M:%S")))
        return list(versions)


def history_page(versions: list[Version], selection: Selection) -> Page:
    """The newest version comes first. One that was never tried on the selection shows its latest result."""
    rows = []
    for version in reversed(versions):
        result = version.result_at(selection) or next(reversed(version.results.values()), None)
        result = result or Result("Not checked" + " yet" * (version is versions[-1]), None, "", "")
        twin = next(other for other in versions if other.fingerprint == version.fingerprint)
        rows.append({
            "version": f"v{version.number}" + f" (as v{twin.number})" * (twin is not version),
            "at": version.clock, "verdict": result.verdict, "us": microseconds(result.us) if result.us else "",
            "config": result.config, "case": result.case,
        })  # fmt: skip
    return Page("", [rows])


def diff_html(old: Version, new: Version) -> str:
    if old is new:
        return Page("", ["Edit the kernel and run its cell to get another version to compare with."]).html()
    hidden = "The source is the same, but a value that it uses differs, such as a tensor, an option or the cases."
    same = "The two are the same." if old.fingerprint == new.fingerprint else hidden
    return source_diff(old.source, new.source) or Page("", [same]).html()
