"""The workbench's widgets: the stepper and the tuner. ipywidgets is imported only when one is first used."""

import os
from typing import TYPE_CHECKING, Any

from ..commands import Tensors, chosen_store, require_seconds
from ..common import handles
from ..declaring import Impl, Op
from ..stepping import Trace
from ..tuning import CustomTimer
from ..views import running_kernel

if TYPE_CHECKING:
    from ._tuner import Tuner


def tuner(
    *targets: Op | Impl,
    peers: bool = True,
    timeout: float = 60.0,
    store: str | os.PathLike[str] | None = None,
    timer: CustomTimer | None = None,
    tensors: Tensors = None,
    **narrow: Any,
) -> "Tuner":
    """Open a panel that checks, times and sweeps configs in the background, while the notebook stays usable.

    The panel follows the code: when you run the cell of a kernel, a helper, the launcher or the op again, it checks
    and times the new version. The arguments are those of `sweep`, and `peers` is as in `bench`. Other keywords set
    the choices in its lists.
    """
    from ._reading import Options
    from ._tuner import Tuner
    from ._watcher import Watcher

    watcher = Watcher(targets, narrow, tensors, timer)
    require_seconds(timeout=timeout)
    return Tuner(watcher, Options(peers, timeout, timer), chosen_store(watcher.impls[0].op, store))


@handles("widget", Trace)
def _stepper_of(trace: Trace) -> Any:
    from ._stepper import Stepper

    return Stepper(trace)


if _shell := running_kernel():  # a stepper is two outputs, which a MIME bundle cannot be
    _shell.display_formatter.ipython_display_formatter.for_type(Trace, lambda trace: _stepper_of(trace).display())
