"""Text, HTML and plotly figures of the workbench's results. Importing a module here registers its handlers."""

from . import _assembly, _assembly_diff, _audits, _figures, _graph_figures, _graphs
from ._checks import check_page
from ._live_map import draw_map, empty_map, map_caption, rejections
from ._page import Page, Small, microseconds, split_parameters
from ._progress import progress_bar
from ._source import show_source
from ._sweeps import winners
from ._timings import NONE_RECORDED, bench_page
from ._traces import StepView, trace_heading
