import copy
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import ROOT
from tests.workbench.tuning.fakes import doubling, looked_up

SAMPLES = ROOT / "tests/project"
MISSING = object()


def places(value, path=()):
    if isinstance(value, dict):
        children = value.items()
    else:
        children = list(enumerate(value))[:2] if isinstance(value, list) else []
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def load_changed(folder, document, place, value):
    document = copy.deepcopy(document)
    parent = document["results"][0]
    for key in place[:-1]:
        parent = parent[key]
    if value is MISSING:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    (folder / "results.json").write_text(json.dumps(document))
    return wb.load(folder / "results.json")


def sample(kind):
    return json.loads((SAMPLES / (f"{kind}.json" if "/" in kind else f"version_1/{kind}.json")).read_text())


@pytest.mark.parametrize("kind", ["bench", "sweep", "graphs", "generations", "version_2/bench", "version_2/profile"])
@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_file_is_refused_or_can_be_shown(tmp_path, kind, data):
    document = sample(kind)
    place = data.draw(st.sampled_from(list(places(document["results"][0]))))
    value = data.draw(st.sampled_from([MISSING, None, "other", 0, -1, math.nan, math.inf, True, [], {}, [None]]))
    try:
        (result,) = load_changed(tmp_path, document, place, value)
    except ValueError as error:
        assert "results.json: results[0]" in str(error)  # noqa: PT017
    else:
        assert repr(result)
        assert result._repr_html_()
        assert isinstance(result, wb.Profile) or len(result.frame) or place in [("timings",), ("trials",)]


@pytest.mark.parametrize(
    ("kind", "rows", "field", "value", "message"),
    [
        ("sweep", "trials", "us", None, r"trials\[\d\].us is null"),
        ("sweep", "trials", "impl", "other", r"trials\[\d\].impl is 'other'"),
        ("bench", "timings", "impl", "other", r"timings\[0\].impl is 'other'"),
        ("bench", "timings", "host_us", None, r"timings\[0\].host_us: input should be a valid number"),
    ],
)
def test_the_error_names_the_field(tmp_path, kind, rows, field, value, message):
    document = sample(kind)
    index = next(i for i, row in enumerate(document["results"][0][rows]) if row.get("is_winner", True))
    with pytest.raises(ValueError, match=message):
        load_changed(tmp_path, document, (rows, index, field), value)


@pytest.mark.parametrize("us", [math.nan, math.inf, -1.0])
def test_a_sweep_loads_with_whatever_its_custom_timer_returned(tmp_path, us):
    timer = looked_up({"a": 3, "b": us, "c": 2})
    sweep = wb.sweep(doubling("abc"), timer=timer, thorough=False, store=tmp_path / "store.jsonl")
    sweep.save(tmp_path / "results.json")
    (loaded,) = wb.load(tmp_path / "results.json")
    assert (repr(loaded.trials), repr(loaded)) == (repr(sweep.trials), repr(sweep))


@pytest.mark.parametrize(("kind", "rows"), [("sweep", "trials"), ("bench", "timings")])
def test_a_parameter_named_like_a_column_keeps_its_values(tmp_path, kind, rows):
    document = sample(kind)
    for row in document["results"][0][rows]:
        row.update({"in_table": False} if kind == "sweep" else {})
        row["case"] |= {"impl": "from the case", "shared": 1}
        row["config"] |= {"status": "from the config", "shared": 2}
    (tmp_path / "results.json").write_text(json.dumps(document))
    frame = wb.load(tmp_path / "results.json")[0].frame
    assert (set(frame.case_impl), list(frame.impl)) == (
        {"from the case"},
        [r["impl"] for r in document["results"][0][rows]],
    )
    if kind == "sweep":
        assert (*set(frame.config_status), *set(frame.shared), *set(frame.config_shared)) == ("from the config", 1, 2)
