"""Time whole steps and whole generations by the wall clock, with CUDA graphs on and off."""

from ._comparison import GraphComparison, StepTiming
from ._generations import Generate, same_tokens, time_generations
from ._latencies import GenerationComparison, Generations
from ._steps import Clock, Compare, Phase, close_results, time_steps
