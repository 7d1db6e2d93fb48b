"""Grammar-constrained decoding. xgrammar and transformers are imported only when a class here is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from ._unenforced import UnenforcedKeywordWarning

if TYPE_CHECKING:
    from ._batch import GrammarBatch
    from ._cache import GrammarCache
    from ._processor import GrammarLogitsProcessor

__all__ = ["GrammarBatch", "GrammarCache", "GrammarLogitsProcessor", "UnenforcedKeywordWarning"]

_MODULES = {"GrammarBatch": "._batch", "GrammarCache": "._cache", "GrammarLogitsProcessor": "._processor"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
