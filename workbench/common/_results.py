"""Results are plain data. Higher layers register here how each kind is shown, drawn and saved."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Action = Literal["page", "text", "plot", "widget", "save"]
Handler = TypeVar("Handler", bound=Callable[..., Any])

_handlers: dict[tuple[Action, type], Callable[..., Any]] = {}


def handles(action: Action, kind: type) -> Callable[[Handler], Handler]:
    """Decorate the function that does `action` for results of this kind. It takes the result first."""

    def register(handler: Handler) -> Handler:
        _handlers[action, kind] = handler
        return handler

    return register


def perform(action: Action, result: Any, *args: Any) -> Any:
    kind = next(kind for kind in type(result).__mro__ if (action, kind) in _handlers)
    return _handlers[action, kind](result, *args)


def live_view(widget: Any) -> dict[str, Any]:
    """The part of a widget's display that JupyterLab shows while the kernel lives."""
    return {kind: data for kind, data in widget._repr_mimebundle_().items() if kind != "text/plain"}


class Shown:
    """A result that has a page, which a terminal shows as text and a notebook as HTML."""

    def __repr__(self) -> str:
        return perform("page", self).text()

    def _repr_html_(self) -> str:
        return perform("page", self).html()


@dataclass(frozen=True, repr=False)
class Saved(Shown):
    """A result of one of the kinds that a results file holds."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole result as JSON that `wb.load` reads."""
        perform("save", self, path)
