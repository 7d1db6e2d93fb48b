"""The checker, which checks implementations one case at a time. It runs in the worker process if there is one."""

import contextlib
import functools
import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from serving_kernels import runtime
from serving_kernels.tooling import Diversion, NotInterpretable, autotuning, kernel_line, launches_to

from .. import declaring
from ..common import Machine, is_out_of_memory, map_tensors, meta_tensor, this_arch, this_machine
from ..declaring import (
    Case,
    Config,
    Impl,
    Inputs,
    TooLarge,
    Unsupported,
    ZeroedAllocations,
    chosen_config,
    label,
    make_inputs,
    plain,
)
from ..isolation import dumps
from ._autotuned import AutotunedRuns
from ._expectation import seeded_if_random
from ._layouts import AS_GIVEN, OTHER_LAYOUTS, GuardedInputs, changes_layout, meta_arguments
from ._limits import overflow_notes, require_launchable
from ._mismatch import Mismatch
from ._report import Outcome
from ._saved import with_saved
from ._variants import CaseCheck, Launch, failing_line

# What a launcher says or does when it expects a GPU, and the code that it is then inside.
_NEEDS_GPU = re.compile(
    r"is_cuda|torch\.cuda\.|not compiled with CUDA|no NVIDIA driver|active drivers"
    r"|(cuda|gpu) (device|tensor)|on (a )?(CUDA|GPU)|device.*['\"]cuda",
    re.IGNORECASE,
)
_TOOLKIT = re.compile(r"/(torch|triton)/|/contextlib\.py|/workbench/declaring/_")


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
        layouts = [AS_GIVEN, *(n for n in OTHER_LAYOUTS if every_layout and changes_layout(self.op, inputs, n))]
        incumbents = {name: impl._incumbent(inputs) for name, impl in self.impls.items()}
        return [meta_arguments(self.op, inputs, layout) for layout in layouts], incumbents

    def triton_launches(self, case: Case, candidates: list[tuple[str, Config]]) -> list[bytes]:
        """Run each (name, config) without its Triton kernels, and return those launches, pickled."""
        inputs, launches = self.inputs(case), []

        def on_meta(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return meta_tensor(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

        def keep(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            launches.append(dumps((kernel, *map_tensors(on_meta, (args, kwargs)))))

        for name, config in candidates:
            impl = self.impls[name]
            with contextlib.suppress(Exception):  # the check meets it again, and reports it
                config = impl._incumbent(inputs) | config
                with (
                    launches_to(Diversion(lambda _: True, keep)),
                    runtime.compile_only(this_arch()),
                    ZeroedAllocations(),
                ):
                    impl.function(**inputs, **config)
        return launches

    def launcher(self, name: str, case: Case, config: Config) -> tuple[Launch, Config]:
        """Return the launcher with its config applied, and that config. `config` overrides the incumbent."""
        impl = self.impls[name]
        config = impl._incumbent(self.for_case(case).inputs) | config
        if name not in self._launchers:
            self._launchers[name] = impl._launcher()
        return functools.partial(self._launchers[name], **config), config

    def _checked_launcher(self, name: str, case: Case, config: Config) -> tuple[Launch, Config]:
        launch, config = self.launcher(name, case, config)
        adapter = self.impls[name].adapter
        return launch if adapter is None else functools.partial(adapter, launch), config

    def check_case(self, name: str, case: Case, config: Config, thorough: bool, limited: bool = False) -> Outcome:
        """Check one config on one case. This raises Mismatch, or whatever the launcher raises."""
        impl, check = self.impls[name], self.for_case(case)
        outcome = functools.partial(Outcome, name, plain(case))
        if reason := impl._missing():
            return outcome("missing", reason)
        launch, config = self._checked_launcher(name, case, config)
        runs = AutotunedRuns(functools.partial(self._compiled, name, case, config))
        try:
            check.expected.uncompared = 0
            runs.as_the_autotuner_chooses(lambda: check.run_as_given(impl, launch, limited))
            notes = runs.with_other_configs(lambda: check.run_as_given(impl, launch)) if thorough else []
            with runs.same_choice():
                refused = check.run_other_variants(impl, launch) if thorough else {}
                draws = check.run_repeated_draws(launch) if thorough else 0
            if count := check.expected.uncompared:
                notes.append(f"It returns more values than the reference, so {count} of them went unchecked.")
            if self.op._is_adopted and not (impl.is_peer or check.interpreted or torch.cuda.is_available()):
                notes.append("It launched no Triton kernel on this CPU, so only its torch code was checked.")
            return outcome("passed", refused=refused, interpreted=check.interpreted, notes=notes, draws=draws)
        except Unsupported as error:
            return outcome("unsupported", str(error))
        except TooLarge:
            return outcome("too large")
        except Mismatch as mismatch:
            mismatch.impl, mismatch.case, mismatch.config = name, plain(case), plain(config | runs.config)
            raise
        except Exception as error:
            if not torch.cuda.is_available() and (status := self._without_gpu(error, name, case, config)):
                return outcome(*status)
            settings = {"on the case": case, "with the config": config | runs.config}
            where = "".join(f" {words} ({label(values)})" for words, values in settings.items() if values)
            error.add_note(f"Raised by {name}{where}.")
            raise

    def _without_gpu(self, error: Exception, name: str, case: Case, config: Config) -> tuple[str, str] | None:
        """The status and reason, if the error means only that this machine cannot run the launcher."""
        if isinstance(error, runtime.NoGpuError):
            reason = str(error) if isinstance(error, NotInterpretable) else ""
            return ("compiled", reason) if self.compile(name, case, config) else ("unsupported", str(error))
        if (line := kernel_line(error)) and not isinstance(error, AssertionError) and not is_out_of_memory(error):
            with contextlib.suppress(Exception):  # if the compiler refuses it too, the kernel is at fault
                if self.compile(name, case, config):
                    return "compiled", f"the interpreter fails {line} ({type(error).__name__}: {error})"
            return None
        if _NEEDS_GPU.search(f"{error}\n{failing_line(error)}"):
            outside = [
                frame for frame in traceback.extract_tb(error.__traceback__) if not _TOOLKIT.search(frame.filename)
            ]
            return "unsupported", f"its launcher needs a GPU: {outside[-1].line}"
        return None

    def autotuned_config(self, name: str, case: Case, config: Config) -> Config:
        """What the launcher's `triton.autotune` kernels choose on this GPU. Finding out runs it once."""
        with autotuning() as launches:
            self._run_unchecked(name, case, config, self.inputs(case))
        return chosen_config(launches)

    def _run_unchecked(self, name: str, case: Case, config: Config, inputs: Inputs) -> None:
        with seeded_if_random(self.op):
            self.launcher(name, case, config)[0](**inputs)

    def try_layout(self, name: str, case: Case, config: Config, layout: str) -> bool:
        """Returns whether the case has a tensor to lay out so. This raises Mismatch or Refused."""
        check = self.for_case(case)
        if applies := changes_layout(self.op, check.inputs, layout):
            launch = self._checked_launcher(name, case, config)[0]
            runs = AutotunedRuns(functools.partial(self._compiled, name, case, config))
            runs.as_the_autotuner_chooses(lambda: check.run(self.impls[name], launch, layout))
        return applies

    def overflow_notes(self, name: str, case: Case, config: Config) -> list[str]:
        return list(overflow_notes(self._compile_first_that_fits(name, case, config)))

    def compile(self, name: str, case: Case, config: Config) -> int:
        """Compile without running, raise if a GPU could not launch the result, and return the number of launches."""
        return len(self._compile_first_that_fits(name, case, config))

    def _compile_first_that_fits(self, name: str, case: Case, config: Config) -> list[runtime.Compiled]:
        compile_it = functools.partial(self._compiled, name, case, config)
        return AutotunedRuns(compile_it).first_that_fits()

    def _compiled(self, name: str, case: Case, config: Config) -> list[runtime.Compiled]:
        inputs = GuardedInputs(self.op, self.for_case(case).inputs, AS_GIVEN).inputs
        with runtime.compile_only(this_arch()) as compiled, contextlib.suppress(Unsupported), ZeroedAllocations():
            self._run_unchecked(name, case, config, inputs)
        if not torch.cuda.is_available():
            require_launchable(compiled)
        return compiled
