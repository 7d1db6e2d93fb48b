"""What the workbench adds to IPython: the `%%cuda` magic, and short tracebacks for a user's mistakes."""

from ._magics import load_ipython_extension, register_in_running_shell
