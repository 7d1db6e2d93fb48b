"""The shapes of real models: the presets, Hugging Face configs, and the cases that a model selects."""

from ._cases import cases_of, is_shaped_by_models, resolve_model, shape_for
from ._config import read_model
from ._model import Model, Quantization
from ._presets import PRESETS, Router, RouterName, name_of, router_named
