"""Helpers that arrange a result's rows: in groups, or as a pandas frame."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pandas import DataFrame
else:
    DataFrame = Any  # pandas is slow to import, so only `data_frame` imports it

Key = TypeVar("Key")
Item = TypeVar("Item")


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group the items by key. Unlike `itertools.groupby`, this does not need equal keys to be adjacent."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def data_frame(rows: Iterable[dict[str, Any]], columns: list[str] | None = None) -> DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=columns)


def with_parameters(columns: dict[str, Any], **groups: dict[str, Any]) -> dict[str, Any]:
    """Put each group's parameters before the columns. One whose name is taken gets its group's, as in `case_impl`."""
    row: dict[str, Any] = {}
    for group, parameters in groups.items():
        for name, value in parameters.items():
            while name in columns or name in row:
                name = f"{group}_{name}"
            row[name] = value
    return row | columns
