"""Text, HTML and plotly forms of the workbench's results."""

from ._source import show_source

__all__ = ["show_source"]
