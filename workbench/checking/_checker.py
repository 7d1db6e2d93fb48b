"""The checker, which checks implementations one case at a time. It runs in the worker process if there is one."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from serving_kernels import runtime

from .. import declaring
from ..common import DEFAULT_ARCH, Machine, this_machine
from ..declaring import Case, Config, Impl, Inputs, TooLarge, Unsupported, label, make_inputs, plain
from ._layouts import AS_GIVEN, LAYOUTS, GuardedInputs, meta_arguments
from ._mismatch import Mismatch
from ._report import Outcome
from ._saved import with_saved
from ._variants import CaseCheck, Launch


class Checker:
    def __init__(self, impls: Sequence[Impl], saved: dict[str, torch.Tensor] | None = None) -> None:
        self.op, self.impls, self._saved = impls[0].op, {impl.name: impl for impl in impls}, saved
        self._current: tuple[str, CaseCheck] | None = None
        self._launchers: dict[str, Launch] = {}

    def _code(self) -> dict[tuple[str, str], str]:
        own = [impl.function for impl in self.impls.values() if not impl.is_peer]
        return declaring.loaded_code(*own, *declaring.specification_of(self.op))

    def __getstate__(self) -> tuple[dict[str, Any], dict[tuple[str, str], str]]:
        return vars(self), self._code()

    def __setstate__(self, state: tuple[dict[str, Any], dict[tuple[str, str], str]]) -> None:
        """A worker imports packages from disk, so make sure that it got the same code as the notebook has loaded."""
        vars(self).update(state[0])
        for (module, name), code in self._code().items():
            if module != "__main__" and state[1].get((module, name), code) != code:
                raise ValueError(f"{module}.{name} in memory differs from its file: reload {module}")

    def machine(self) -> Machine:
        return this_machine()

    def small_case_indices(self, cases: list[Case]) -> list[int]:
        return list(map(cases.index, declaring.small_cases(self.op, cases)))

    def inputs(self, case: Case, seed: int = 0) -> Inputs:
        inputs = make_inputs(self.op, case, seed)
        return with_saved(self.op, inputs, self._saved) if self._saved else inputs

    def for_case(self, case: Case) -> CaseCheck:
        if self._current is None or self._current[0] != label(case):
            self.release_case()
            other = functools.cache(lambda: self.inputs(case, seed=1))
            self._current = label(case), CaseCheck(self.op, self.inputs(case), other)
        return self._current[1]

    def release_case(self) -> None:
        self._current = None
        self._launchers.clear()

    def prepare(self, case: Case) -> None:
        """Do the slow set-up of a case in advance, so that it does not count against an implementation's time limit."""
        self.for_case(case)

    def compile_inputs(self, case: Case, every_layout: bool) -> tuple[list[Inputs], dict[str, Config]]:
        """Return the inputs as meta tensors to compile for, once per layout, and each implementation's incumbent."""
        inputs = self.inputs(case)
        layouts = LAYOUTS if every_layout else [AS_GIVEN]
        incumbents = {name: impl._incumbent(inputs) for name, impl in self.impls.items()}
        return [meta_arguments(inputs, layout) for layout in layouts], incumbents

    def launcher(self, name: str, case: Case, config: Config) -> tuple[Launch, Config]:
        """Return the launcher with its config applied, and that config. `config` overrides the incumbent."""
        impl = self.impls[name]
        config = impl._incumbent(self.for_case(case).inputs) | config
        if name not in self._launchers:
            self._launchers[name] = impl._launcher()
        return functools.partial(self._launchers[name], **config), config

    def check_case(self, name: str, case: Case, config: Config, thorough: bool, limited: bool = False) -> Outcome:
        """Check one config on one case. This raises Mismatch, or whatever the launcher raises."""
        impl, check = self.impls[name], self.for_case(case)
        outcome = functools.partial(Outcome, name, plain(case))
        if reason := impl._missing():
            return outcome("missing", reason)
        launch, config = self.launcher(name, case, config)
        if impl.adapter is not None:
            launch = functools.partial(impl.adapter, launch)
        try:
            check.run_as_given(impl, launch, limited)
            refused = check.run_other_variants(impl, launch) if thorough else {}
            return outcome("passed", refused=refused, interpreted=check.interpreted)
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
        """Compile for the default architecture, and return the number of launches."""
        inputs = GuardedInputs(self.op, self.for_case(case).inputs, AS_GIVEN).inputs
        with runtime.compile_only(DEFAULT_ARCH) as compiled, contextlib.suppress(Unsupported):
            self.launcher(name, case, config)[0](**inputs)
        return len(compiled)
