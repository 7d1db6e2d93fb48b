"""The workbench's widgets: the stepper and the tuner. ipywidgets is imported only when one is first used."""

import os
from typing import TYPE_CHECKING, Any

from .. import commands
from ..commands import chosen_store, impls_to_tune, require_seconds
from ..common import handles
from ..declaring import Impl, Op
from ..recorded_calls import Calls
from ..stepping import Trace
from ..tuning import CustomTimer

if TYPE_CHECKING:
    from ._tuner import Tuner


def tuner(
    *targets: Op | Impl,
    peers: bool = True,
    timeout: float = 60.0,
    store: str | os.PathLike[str] | None = None,
    timer: CustomTimer | None = None,
    tensors: Calls | str | os.PathLike[str] | None = None,
    **narrow: Any,
) -> "Tuner":
    """Open a panel that checks, times and sweeps configs in the background, while the notebook stays usable.

    The arguments are those of `sweep`, and `peers` is as in `bench`. Other keywords set the choices in its lists.
    """
    from ._tuner import Tuner

    impls = impls_to_tune(targets if tensors is None else commands.with_tensors(targets, tensors, narrow), narrow)
    require_seconds(timeout=timeout)
    return Tuner(impls, narrow, peers=peers, timeout=timeout, store=chosen_store(impls[0].op, store), timer=timer)


@handles("widget", Trace)
def _stepper_of(trace: Trace) -> Any:
    from ._stepper import Stepper

    return Stepper(trace)
