"""Time whole steps and whole generations by the wall clock, with CUDA graphs on and off."""

from ._generations import Generate, same_tokens, time_generations
from ._result import GenerationComparison, Generations, GraphComparison, StepTiming
from ._steps import Clock, Compare, Phase, close_results, time_steps
