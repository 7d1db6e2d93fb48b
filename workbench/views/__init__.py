"""Text, HTML and plotly figures of the workbench's results. Importing a module here registers its handlers."""

from . import _assembly, _assembly_diff, _audits, _calls, _comparisons, _figures, _graph_figures, _graphs, _profiles
from ._checks import check_page
from ._jupyter import running_kernel
from ._live_map import SpeedMap, config_id, fastest, rejections
from ._page import Page, Small, count, microseconds, split_parameters
from ._progress import progress_bar
from ._source import show_source
from ._source_diff import source_diff
from ._sweeps import winners
from ._tiles import Tile, tiles_html
from ._timings import NONE_RECORDED, bench_page, ratio_cells
from ._traces import StepView, trace_heading
