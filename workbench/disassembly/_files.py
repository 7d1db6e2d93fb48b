"""Turn the paths in a compiler's line tables into the user's own files, under short names."""

import linecache
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePath

Place = tuple[str, int]
Frame = tuple[str, int, int]  # path, line and column

NOWHERE: Place = ("", 0)


class Files:
    def __init__(self, sources: Mapping[str, Mapping[int, str]], is_python: bool) -> None:
        cells = [path for path in sources if is_python and _is_cell(path)]
        names = {path: f"cell {index}" if len(cells) > 1 else "cell" for index, path in enumerate(cells, 1)}
        taken = Counter(PurePath(path).name for path in sources)
        for path in sources:
            # A folder is kept only where it tells two files apart.
            parts = PurePath(path).parts[-1 if taken[PurePath(path).name] == 1 else -2 :]
            name = names.setdefault(path, "/".join(parts))
            if (uses := list(names.values()).count(name)) > 1:
                names[path] = f"{name} ({uses})"
        self.sources = {names[path]: dict(lines) for path, lines in sources.items()}
        self._names = {os.path.normpath(path): names[path] for path in sorted(sources, key=len, reverse=True)}
        self._found: dict[str, str | None] = {}

    def own_name(self, path: str) -> str | None:
        """None for Triton's library and CUDA's headers. Compilers put the working folder before a bare name."""
        if path not in self._found:
            whole = os.path.normpath(path)
            matches = (name for own, name in self._names.items() if whole == own or whole.endswith(f"/{own}"))
            self._found[path] = next(matches, None)
        return self._found[path]

    def name(self, path: str) -> str:
        return self.own_name(path) or os.path.basename(path)

    def places(self, frames: Iterable[Frame]) -> tuple[Place, ...]:
        """The user's lines in a stack of inlined calls, innermost first. Line 0 is the compiler's own."""
        return tuple((name, line) for path, line, _ in frames if line and (name := self.own_name(path))) or (NOWHERE,)


def _is_cell(path: str) -> bool:
    """A cell is in the line cache with no time of change, even where a debugger has written it to disk."""
    entry = linecache.cache.get(path, ())
    return not os.path.exists(path) or (len(entry) == 4 and entry[1] is None)
