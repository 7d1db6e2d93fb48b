"""The `workbench` command."""

from ._app import app, main
