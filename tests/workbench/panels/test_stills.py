"""What a notebook keeps of the widgets when it is run without a browser."""

import nbformat
from nbclient import NotebookClient

from tests.support import ROW_SUM


def test_a_notebook_keeps_the_last_state_of_a_trace_and_a_tuner(tmp_path):
    cells = [
        ROW_SUM,
        "wb.trace(tiled)",
        "panel = wb.tuner(tiled, peers=False)\npanel",
        "@triton.jit\ndef add(first, second):\n    return first - second",
        "assert panel.wait().reading.error",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()
    (live, trace), (_, tuner) = ([output.data for output in cell.outputs] for cell in notebook.cells[1:3])
    assert list(live) == ["application/vnd.jupyter.widget-view+json"]
    assert trace["text/plain"].startswith("Trace of kernel")
    assert tuner["text/plain"].startswith("Tuner of row_sum\nRejected\ntiled(BLOCK=64), version 2")
    assert "is wrong" in tuner["text/html"]
