import copy
import dataclasses
import itertools
import pickle
import types

import pytest

from serving_kernels.graphs import GraphPolicy, capture_sizes

pytestmark = pytest.mark.filterwarnings("error")


def backend(name="loop", **fallbacks):
    return types.SimpleNamespace(__name__=name, capture_fallbacks=fallbacks)


def answers(policy):
    return policy.enabled("prefill"), policy.enabled("decode")


def test_the_sizes_are_sglangs():
    decode = [1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 497, 16), *range(512, 1025, 32)]
    prefill = [*range(4, 33, 4), *range(48, 257, 16), *range(288, 513, 32), *range(576, 1025, 64)]
    prefill += [*range(1280, 4097, 256), *range(4608, 8193, 512)]
    for largest in range(1, 1025):
        assert capture_sizes(largest) == [size for size in decode if size < largest] + [largest]
    for largest in (3, 4, 47, 1000, 8192):
        assert capture_sizes(largest, phase="prefill") == [size for size in prefill if size <= largest]
    assert (len(capture_sizes(256)), len(capture_sizes(512))) == (36, 52)


def test_only_the_declared_phase_goes_off_with_one_warning():
    with pytest.warns(UserWarning, match="off for prefill") as caught:
        policy = GraphPolicy().resolve(backend(prefill="it computes every expert"))
    assert answers(policy) == (False, True)
    assert [str(warning.message) for warning in caught] == [
        "CUDA graphs are off for prefill. loop takes a slower path under capture: it computes every expert. "
        "To turn them on, use GraphPolicy(prefill=True)."
    ]
    assert caught[0].filename == __file__


def test_several_phases_and_back_ends_share_one_warning():
    with pytest.warns(UserWarning, match=r"prefill and decode\. mla .* A\. loop .* B\. .*=True, decode=True") as caught:
        policy = GraphPolicy().resolve(backend("mla", prefill="A"), len, backend(decode="B"))
    assert (answers(policy), len(caught)) == ((False, False), 1)


def test_the_rule_goes_by_capability_and_not_by_name():
    assert answers(GraphPolicy().resolve(backend("DeepseekV3ForCausalLM trtllm_mla"))) == (True, True)
    assert answers(GraphPolicy().resolve(len)) == (True, True)


def test_there_is_no_default_before_the_back_end_is_resolved():
    policy = GraphPolicy(decode=False)
    policy.resolve(backend())
    assert not policy.enabled("decode")
    with pytest.raises(RuntimeError, match="prefill graphs depend on the back end"):
        policy.enabled("prefill")


@pytest.mark.parametrize("choices", list(itertools.product([True, False], repeat=2)))
def test_a_choice_always_wins_and_quietly(choices):
    slow = backend(prefill="A", decode="B")
    for carry in (copy.copy, copy.deepcopy, dataclasses.replace, lambda policy: pickle.loads(pickle.dumps(policy))):
        policy = GraphPolicy(*choices)
        for each in (backend(), slow, slow, backend()):
            policy = carry(carry(policy).resolve(each))
            assert answers(policy) == choices


def test_a_default_never_becomes_a_choice():
    slow, on = backend(decode="B"), GraphPolicy().resolve(backend())
    with pytest.warns(UserWarning, match="off for decode"):
        off = on.resolve(slow)
    assert answers(pickle.loads(pickle.dumps(off)).resolve(slow)) == (True, False)  # and no second warning
    assert answers(off.resolve(backend())) == answers(dataclasses.replace(off, decode=True)) == (True, True)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: capture_sizes(0), "largest is 0"),
        (lambda: capture_sizes(8, phase="verify"), "phase is 'verify'"),
        (lambda: GraphPolicy(decode="off"), "decode is 'off' but must be True, False or None"),
        (lambda: GraphPolicy(True, True).enabled("extend"), "phase is 'extend'"),
        (lambda: GraphPolicy().resolve("auto"), "must be the back end itself"),
        (lambda: GraphPolicy().resolve(None), "must be the back end itself"),
        (lambda: GraphPolicy().resolve(backend(prefil="A")), "loop.capture_fallbacks is 'prefil'"),
        (lambda: GraphPolicy().resolve(backend(prefill=True)), "must give the reason"),
        (lambda: GraphPolicy().resolve(types.SimpleNamespace(capture_fallbacks=["decode"])), "must be a dict"),
    ],
)
def test_mistakes_are_named(call, said):
    with pytest.raises((TypeError, ValueError), match=said):
        call()
