"""The base classes of results. Results are plain data, and higher layers register how to show, plot and save them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Action = Literal["page", "text", "plot", "widget", "save"]
Handler = TypeVar("Handler", bound=Callable[..., Any])

_handlers: dict[tuple[Action, type], Callable[..., Any]] = {}


def handles(action: Action, kind: type) -> Callable[[Handler], Handler]:
    """Register the function that performs `action` for results of this type. Its first argument is the result."""

    def register(handler: Handler) -> Handler:
        _handlers[action, kind] = handler
        return handler

    return register


def dispatch(action: Action, result: Any, *args: Any) -> Any:
    kind = next(kind for kind in type(result).__mro__ if (action, kind) in _handlers)
    return _handlers[action, kind](result, *args)


def live_view(widget: Any) -> dict[str, Any]:
    """The widget's MIME bundle without its plain text. JupyterLab shows it only while the Jupyter kernel is running."""
    return {kind: data for kind, data in widget._repr_mimebundle_().items() if kind != "text/plain"}


class Displayable:
    """A result that displays as text in a terminal and as HTML in a notebook."""

    def __repr__(self) -> str:
        return dispatch("page", self).text()

    def _repr_html_(self) -> str:
        return dispatch("page", self).html()


@dataclass(frozen=True, repr=False)
class Savable(Displayable):
    """A result that can be written to a results file."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole result as JSON that `wb.load` reads."""
        dispatch("save", self, path)
