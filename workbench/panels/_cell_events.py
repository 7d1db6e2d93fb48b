"""Tell a panel when the notebook's cells run."""

from collections.abc import Callable
from typing import Any

from ..views import running_kernel


def current_cell() -> str | None:
    """The id of the cell that is running, if a notebook has sent one."""
    shell = running_kernel()
    return shell and shell.get_parent().get("metadata", {}).get("cellId")


def watch_cells(before: Callable[[], None], after: Callable[[], None], on_rerun: Callable[[], None]) -> None:
    """Call `before` and `after` around every cell, until the cell that is running now is run again."""
    shell, own = running_kernel(), current_cell()

    def pre_run(info: Any) -> None:
        if own is None or info.cell_id != own:
            return before()
        shell.events.unregister("pre_run_cell", pre_run)
        shell.events.unregister("post_run_cell", post_run)
        return on_rerun()

    def post_run(_: Any) -> None:
        after()

    if shell is not None:
        shell.events.register("pre_run_cell", pre_run)
        shell.events.register("post_run_cell", post_run)
