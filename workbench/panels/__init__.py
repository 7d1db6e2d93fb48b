"""The ipywidgets forms of the workbench: the stepper and the tuner."""

from typing import Any


def live_view(widget: Any) -> dict[str, Any]:
    """The part of a display that JupyterLab shows while the kernel lives."""
    return {kind: data for kind, data in widget._repr_mimebundle_().items() if kind != "text/plain"}
