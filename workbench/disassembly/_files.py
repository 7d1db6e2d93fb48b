"""Map the paths in a compiler's line tables to short names for the user's own files."""

import linecache
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePath

SourceLine = tuple[str, int]
Frame = tuple[str, int, int]  # path, line and column

NO_SOURCE: SourceLine = ("", 0)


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

    def user_file_name(self, path: str) -> str | None:
        """The short name, or None for Triton's and CUDA's own files. Compilers prefix a bare name with the cwd."""
        if path not in self._found:
            whole = os.path.normpath(path)
            matches = (name for own, name in self._names.items() if whole == own or whole.endswith(f"/{own}"))
            self._found[path] = next(matches, None)
        return self._found[path]

    def name(self, path: str) -> str:
        return self.user_file_name(path) or os.path.basename(path)

    def places(self, frames: Iterable[Frame]) -> tuple[SourceLine, ...]:
        """The user's lines in a stack of inlined calls, innermost first. Line 0 is the compiler's own."""
        lines = tuple((name, line) for path, line, _ in frames if line and (name := self.user_file_name(path)))
        return lines or (NO_SOURCE,)


def _is_cell(path: str) -> bool:
    """Whether `path` is a notebook cell, which has no mtime in the line cache even if a debugger wrote it to disk."""
    entry = linecache.cache.get(path, ())
    return not os.path.exists(path) or (len(entry) == 4 and entry[1] is None)
