"""The built-in ops. Each module here without a leading underscore declares the op of its own name."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping

from .._op import Op


class Builtins(Mapping[str, Op]):
    """Imports an op, and with it Triton, only when it is asked for."""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Op:
        if name not in list(self):
            raise KeyError(f"there is no built-in op {name!r}; there are: {', '.join(self)}")
        return getattr(importlib.import_module(f"{__name__}.{name}"), name)

    def __repr__(self) -> str:
        return f"<built-in ops: {', '.join(self)}>"
