"""Results are plain data. This gives them a text and an HTML form, which `views` draws."""

import importlib
import os
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar


class Shown:
    _view: ClassVar[str]

    def _views(self) -> ModuleType:
        return importlib.import_module(f"workbench.views.{self._view}")

    def __repr__(self) -> str:
        return self._views().page(self).text()

    def _repr_html_(self) -> str:
        return self._views().page(self).html()


@dataclass(frozen=True, repr=False)
class Saved(Shown):
    """A result of one of the kinds that a results file holds."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """All of it, as JSON that `wb.load` reads."""
        from ._saving import save

        save([self], path)
