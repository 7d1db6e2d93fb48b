"""The built-in ops. Each module here without a leading underscore declares the op of its own name."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping

from ..declaring import Op, find_op_folder, load_op_folder
from ._layer_comparison import compare_layers
from ._moe import post_process, routed_ids


class BuiltinOps(Mapping[str, Op]):
    """The built-in ops by name. An op, and with it Triton, is imported only when it is looked up.

    A look-up also finds an op that `workbench new` wrote in the current folder, but iteration does not list those.
    """

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Op:
        if name in list(self):
            return getattr(importlib.import_module(f"{__name__}.{name}"), name)
        if (folder := find_op_folder(name)) is None:
            raise KeyError(f"there is no built-in op {name!r}; there are: {', '.join(self)}")
        return load_op_folder(folder)

    def __contains__(self, name: object) -> bool:
        return name in list(self) or find_op_folder(name) is not None

    def __repr__(self) -> str:
        return f"<built-in ops: {', '.join(self)}>"
