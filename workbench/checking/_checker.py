"""Checks implementations one case at a time. It lives in the worker process when there is one."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from serving_kernels import runtime

from ..common import DEFAULT_ARCH, Machine, this_machine
from ..declaring import (
    Case,
    Config,
    Impl,
    Inputs,
    TooLarge,
    Unsupported,
    label,
    loaded_code,
    make_inputs,
    plain,
    small_cases,
    specification_of,
)
from ._layouts import AS_GIVEN, LAYOUTS, Guarded, stand_ins
from ._mismatch import Mismatch
from ._report import Outcome
from ._saved import with_saved
from ._trials import Launch, Trials


class Checker:
    def __init__(self, impls: Sequence[Impl], saved: dict[str, torch.Tensor] | None = None) -> None:
        self.op, self.impls, self._saved = impls[0].op, {impl.name: impl for impl in impls}, saved
        self._current: tuple[str, Trials] | None = None
        self._launchers: dict[str, Launch] = {}

    def _code(self) -> dict[tuple[str, str], str]:
        return loaded_code(
            *(impl.function for impl in self.impls.values() if not impl.is_peer), *specification_of(self.op)
        )

    def __getstate__(self) -> tuple[dict[str, Any], dict[tuple[str, str], str]]:
        return vars(self), self._code()

    def __setstate__(self, state: tuple[dict[str, Any], dict[tuple[str, str], str]]) -> None:
        """A worker imports packages from disk. It must not vouch for other code than the notebook runs."""
        vars(self).update(state[0])
        for (module, name), code in self._code().items():
            if module != "__main__" and state[1].get((module, name), code) != code:
                raise ValueError(f"{module}.{name} in memory differs from its file: reload {module}")

    def machine(self) -> Machine:
        return this_machine()

    def small_positions(self, cases: list[Case]) -> list[int]:
        return list(map(cases.index, small_cases(self.op, cases)))

    def inputs(self, case: Case, seed: int = 0) -> Inputs:
        inputs = make_inputs(self.op, case, seed)
        return with_saved(self.op, inputs, self._saved) if self._saved else inputs

    def trials(self, case: Case) -> Trials:
        if self._current is None or self._current[0] != label(case):
            self.forget()
            other = functools.cache(lambda: self.inputs(case, seed=1))
            self._current = label(case), Trials(self.op, self.inputs(case), other)
        return self._current[1]

    def forget(self) -> None:
        self._current = None
        self._launchers.clear()

    def prepare(self, case: Case) -> None:
        """The slow start of a case, which should not count against an implementation's time limit."""
        self.trials(case)

    def outline(self, case: Case, every_layout: bool) -> tuple[list[Inputs], dict[str, Config]]:
        """Stand-ins to compile for, and each implementation's incumbent config."""
        inputs = self.inputs(case)
        layouts = LAYOUTS if every_layout else [AS_GIVEN]
        incumbents = {name: impl._incumbent(inputs) for name, impl in self.impls.items()}
        return [stand_ins(inputs, layout) for layout in layouts], incumbents

    def launcher(self, name: str, case: Case, config: Config) -> tuple[Launch, Config]:
        """`config` need only name what differs from the incumbent."""
        impl = self.impls[name]
        config = impl._incumbent(self.trials(case).inputs) | config
        if name not in self._launchers:
            self._launchers[name] = impl._launcher()
        return functools.partial(self._launchers[name], **config), config

    def check_case(self, name: str, case: Case, config: Config, thorough: bool, limited: bool = False) -> Outcome:
        """Raises Mismatch, or whatever the launcher does."""
        impl, trials = self.impls[name], self.trials(case)
        outcome = functools.partial(Outcome, name, plain(case))
        if reason := impl._missing():
            return outcome("missing", reason)
        launch, config = self.launcher(name, case, config)
        if impl.adapter is not None:
            launch = functools.partial(impl.adapter, launch)
        try:
            trials.gate(impl, launch, limited)
            refused = trials.stress(impl, launch) if thorough else {}
            return outcome("passed", refused=refused, interpreted=trials.interpreted)
        except Unsupported as error:
            return outcome("unsupported", str(error))
        except TooLarge:
            return outcome("too large")
        except runtime.NoGpuError as error:
            if torch.cuda.is_available():
                raise
            if not self.compile(name, case, config):
                return outcome("unsupported", str(error))
            return outcome("compiled")
        except Mismatch as mismatch:
            mismatch.impl, mismatch.case, mismatch.config = name, plain(case), plain(config)
            raise
        except Exception as error:
            error.add_note(f"Raised by {name} on the case ({label(case)}) with the config ({label(config)}).")
            raise

    def compile(self, name: str, case: Case, config: Config) -> int:
        """For the default architecture. Returns the number of launches."""
        inputs = Guarded(self.op, self.trials(case).inputs, AS_GIVEN).inputs
        with runtime.compile_only(DEFAULT_ARCH) as compiled, contextlib.suppress(Unsupported):
            self.launcher(name, case, config)[0](**inputs)
        return len(compiled)
