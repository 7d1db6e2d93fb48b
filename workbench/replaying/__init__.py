"""Time whole steps and whole generations by the wall clock, with CUDA graphs on and off."""

from ._comparison import GraphComparison
from ._latencies import GenerationComparison
from ._verbs import compare_generations, compare_graphs

__all__ = ["GenerationComparison", "GraphComparison", "compare_generations", "compare_graphs"]
