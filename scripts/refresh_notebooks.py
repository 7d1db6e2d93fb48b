"""Regenerate the saved outputs of the notebooks, in steps that may run on different machines."""

import base64
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import nbformat
import typer
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from scripts._paths import NOTEBOOKS

RECORDED = NOTEBOOKS / "recorded"
WIDGET = "application/vnd.jupyter.widget-view+json"
PLOTLY = "application/vnd.plotly.v1+json"

app = typer.Typer(add_completion=False)


def _chosen(paths: list[Path] | None) -> list[Path]:
    return paths or sorted(NOTEBOOKS.glob("*.ipynb"))


def _executed(path: Path) -> nbformat.NotebookNode:
    """Run it in an empty folder, so that it neither finds nor changes the files that a reader made with it."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, RECORDED.name).symlink_to(RECORDED)
        resources = {"metadata": {"path": folder}}
        return NotebookClient(nbformat.read(path, as_version=4), record_timing=False, resources=resources).execute()


def _save(notebook: nbformat.NotebookNode, path: Path) -> None:
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:  # progress bars and warnings, which name this machine's paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:  # it dies with the kernel, and would hide the static form
                output.get("data", {}).pop(WIDGET, None)
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    nbformat.write(notebook, path)


@app.command()
def sources(paths: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Renew only the source that `wb.show_source` displays. Needs no GPU."""
    for path in _chosen(paths):
        notebook = nbformat.read(path, as_version=4)
        if showing := [
            i for i, cell in enumerate(notebook.cells) if "outputs" in cell and "show_source(" in cell.source
        ]:
            fresh = _executed(path)
            for index in showing:
                notebook.cells[index].outputs[-1].data = fresh.cells[index].outputs[-1].data
            nbformat.write(notebook, path)


@app.command()
def execute(paths: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Run them, one at a time, and record their timings. Needs a GPU.

    A notebook that fails keeps its saved outputs, and the others still run. Once all of the notebooks have run without
    a failure, the recordings that none of them wrote are deleted.
    """
    from scripts._measuring import require_gpu

    require_gpu()
    os.environ.update(WORKBENCH_RECORD=str(RECORDED))
    earlier = {path: path.stat().st_mtime_ns for path in RECORDED.glob("*.json")}
    has_failed = False
    for path in _chosen(paths):
        start = time.monotonic()
        try:
            _save(_executed(path), path)
        except (CellExecutionError, DeadKernelError) as error:
            has_failed = True
            print(f"{path.name} failed: {error}", flush=True)
        else:
            print(f"executed {path.name} in {time.monotonic() - start:.0f} s", flush=True)
    if has_failed:
        raise typer.Exit(1)
    if not paths:
        for path, written in earlier.items():
            if path.stat().st_mtime_ns == written:
                path.unlink()


@app.command()
def pictures(paths: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Give each figure a PNG, for viewers that run no JavaScript. Needs Chromium or Chrome."""
    import plotly.io

    for path in _chosen(paths):
        notebook = nbformat.read(path, as_version=4)
        for data in (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])):
            if figure := data.get(PLOTLY):
                png = plotly.io.to_image(
                    figure, "png", width=900, height=figure["layout"].get("height"), validate=False
                )
                data["image/png"] = base64.b64encode(png).decode()
        nbformat.write(notebook, path)


if __name__ == "__main__":
    app()
