"""Turn a function into a shipped op: back ends, tuned tables, the launch cache and `torch.ops`."""

from ._backends import Backends
from ._launch_cache import plans
from ._shipping import shipped_op
from ._table_format import TABLE_FORMAT, TABLE_VERSION, Entry, Value, read_document, read_table
from ._tables import Choice, effective_case, reload_tables, shipped_tables, table_paths, tables_dir, tuned_choice
