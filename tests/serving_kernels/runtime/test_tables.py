import json

import pytest
import torch

import serving_kernels as sk
from serving_kernels.moe import reduce
from serving_kernels.moe.reduce import cuda_impl
from serving_kernels.runtime import compile_only, reload_tables, tuned_choice


def entry(tokens, backend="cuda", us=1.0, hidden=7168, **config):
    case = {"itemsize": 2, "top_k": 8, "hidden": hidden, "tokens": tokens}
    return {"case": case, "backend": backend, "config": config, "us": us}


def document(*entries, arch="sm_89"):
    return {
        "format": "kernel-workbench/tuned-table",
        "version": 1,
        "op": "sum_reduce",
        "arch": arch,
        "entries": entries,
    }


def install(tables, content, arch="sm_89"):
    path = tables / "sum_reduce" / f"{arch}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    reload_tables()
    return path


@pytest.fixture
def chosen(monkeypatch):
    """The back end and config with which `sum_reduce` calls a launcher."""

    def call(tokens, arch="sm_89", hidden=7168, backend="auto"):
        calls = []

        def spy(name):
            def launcher(*_, **config):
                calls.append((name, config))

            launcher.__kwdefaults__ = real(name).__kwdefaults__
            return launcher

        real = reduce.sum_reduce.backends.launcher
        with monkeypatch.context() as patch, compile_only(arch):
            patch.setattr(reduce.sum_reduce.backends, "launcher", spy)
            sk.sum_reduce(torch.empty(tokens, 8, hidden, dtype=torch.bfloat16, device="meta"), backend=backend)
        return calls[0]

    return call


def test_auto_takes_the_fastest_entry_of_the_nearest_case(tables, chosen):
    entries = [
        entry(1, THREADS=32),
        entry(1, "triton", us=2, BLOCK=256),
        entry(256, us=9, THREADS=512),
        entry(256, "triton", us=8, BLOCK=2048),
    ]
    install(tables, document(*entries, entry(256, hidden=512, THREADS=64)))
    assert chosen(3) == ("cuda", {"THREADS": 32})
    assert chosen(100) == chosen(9999, hidden=6000) == ("triton", {"BLOCK": 2048})
    assert chosen(100, backend="cuda") == ("cuda", {"THREADS": 512})
    assert chosen(1, hidden=600) == ("cuda", {"THREADS": 64})


def test_an_unknown_gpu_gets_a_small_batch_and_a_large_batch_shape(tables, chosen):
    assert chosen(128) == ("cuda", cuda_impl._SMALL_BATCH)
    assert chosen(129) == ("cuda", cuda_impl._LARGE_BATCH)


def test_a_users_entry_overrides_the_shipped_one_for_its_case_alone(tables, chosen):
    case = entry(16384)["case"]
    shipped = tuned_choice("sum_reduce", "sm_90", case)
    assert "tuned/sm_90.json" in shipped.origin
    install(tables, document(entry(1, us=1e6, THREADS=1024), arch="sm_90"), "sm_90")
    assert chosen(1, "sm_90") == ("cuda", {"THREADS": 1024})
    assert chosen(16384, "sm_90") == (shipped.backend, shipped.config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_table_saved_on_windows_loads(tables, chosen, encoding):
    text = json.dumps(document(entry(1.0, THREADS=32.0)) | {"note": "für H100"}, indent="\t", ensure_ascii=False)
    install(tables, text.replace("\n", "\r\n").encode(encoding))
    assert chosen(1) == ("cuda", {"THREADS": 32})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\x00", "not valid JSON"),
        (b'{"format": 1,}', "not valid JSON.*line 1"),
        (b'{"op": 1, "op": 2}', "'op' is given twice"),
        (b"[]", "format must be"),
        (document() | {"version": 2}, "version is 2"),
        (document() | {"op": "other"}, "op is 'other'"),
        (document(arch="sm_90"), "arch is 'sm_90'"),
        (document() | {"entries": None}, "entries must be a list"),
        (document(entry(1) | {"confg": {}}), r"entries\[0\].confg is not one of"),
        (document(entry(1) | {"config": None}), r"entries\[0\].config must be an object"),
        (document(entry(1, us="1,5")), r"entries\[0\].us is '1,5'"),
        (document(entry("1")), r"entries\[0\].case.tokens is '1'"),
        (document(entry(1) | {"case": {"token": 1}}), r"entries\[0\].case.token is not one of"),
        (document(entry(1, "cude")), r"entries\[0\].backend is 'cude'"),
        (document(entry(1, THREDS=32)), r"entries\[0\].config.THREDS is not one of"),
        (document(entry(1, PDL="false")), r"entries\[0\].config.PDL is 'false'"),
        (document(entry(1, THREADS=-64)), r"entries\[0\].config.THREADS is -64"),
    ],
)
def test_a_bad_table_names_its_file_and_field(tables, chosen, content, message):
    path = install(tables, content)
    with pytest.raises(ValueError, match=message) as caught:
        chosen(1)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(("backend", "config"), [("cuda", {"THREADS": 2048}), ("triton", {"BLOCK": 2**21})])
def test_a_config_that_cannot_launch_names_its_entry(tables, backend, config):
    path = install(tables, document(entry(1), entry(256, backend, **config)))
    with compile_only("sm_89"), pytest.raises(Exception, match=r"from .*entries\[1\]") as caught:
        sk.sum_reduce(torch.empty(256, 8, 2**22, dtype=torch.bfloat16, device="meta"))
    assert caught.value.__notes__ == [f"sum_reduce ran {backend} with {config}, from {path}: entries[1]"]


@pytest.mark.gpu
def test_a_first_call_inside_a_capture_works(cache):
    x = torch.ones(4, 2, 66, dtype=torch.float16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = sk.sum_reduce(x)
    graph.replay()
    assert (total == 2).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", [{"tokens": 200}, {"tokens": 129}, {"hidden": None}, {"tokens": None, "top_k": None}])
def test_an_entry_that_a_user_wrote_for_a_call_serves_it(tables, chosen, case):
    written = entry(256, THREADS=1024)
    install(tables, document(written | {"case": written["case"] | case}, arch="sm_90"), "sm_90")
    assert chosen(200, "sm_90") == chosen(256, "sm_90") == ("cuda", {"THREADS": 1024})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["sm90.json", "SM_90.JSON", "sm-90.json", "sm_90a.json"])
def test_another_spelling_of_a_tables_name_is_read(tables, chosen, name):
    path = install(tables, document(entry(1, THREADS=1024), arch="sm_90"), "sm_90")
    path.rename(path.with_name(name))
    install(tables, document(entry(1, THREADS=32)))  # another GPU's is no stray
    assert chosen(1, "sm_90") == ("cuda", {"THREADS": 1024})


@pytest.mark.parametrize("place", ["sum_reduce/h100.json", "sum_reduce.json", "sm_89.json"])
def test_a_table_in_the_wrong_place_is_named(tables, chosen, place):
    install(tables, document(entry(1, THREADS=1024))).rename(tables / place)
    with pytest.warns(UserWarning, match=f"{place} is not used: .* must be .*sum_reduce/sm_89.json"):
        assert chosen(1) == ("cuda", cuda_impl._SMALL_BATCH)


@pytest.mark.parametrize(
    ("unusable", "message"),
    [
        (entry(200, us=0, THREADS=32), r"entries\[0\] is not used: .*entries\[1\] serves the same calls, since batch"),
        (entry(256, us=2, THREADS=32), r"entries\[0\] is not used: .*entries\[1\] serves the same calls$"),
        (entry(256, hidden=-1, THREADS=32), r"entries\[0\].case.hidden is -1, which matches no call"),
    ],
)
def test_an_entry_that_no_call_can_reach_is_named(tables, chosen, unusable, message):
    install(tables, document(unusable, entry(256, THREADS=64)))
    with pytest.warns(UserWarning, match=message):
        assert chosen(200) == ("cuda", {"THREADS": 64})


def test_a_users_own_op_is_looked_up_by_its_exact_case(tables):
    entries = [
        {"case": {"tokens": n, "bias": b}, "backend": "mine", "config": {"B": n}}
        for n, b in [(96, 1), (128, 1), (97, None)]
    ]
    (tables / "own").mkdir(parents=True)
    (tables / "own/sm_89.json").write_text(json.dumps(document(*entries) | {"op": "own"}))
    found = [tuned_choice("own", "sm_89", {"bias": b, "tokens": n}) for n, b in [(97, 1), (128, 1), (128, None)]]
    assert [choice.config["B"] for choice in found] == [96, 128, 97]
