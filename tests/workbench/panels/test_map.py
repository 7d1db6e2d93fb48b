"""The map of a large sweep."""

import random
import re

from workbench.tuning import Trial
from workbench.views import SpeedMap, fastest


def trial(block, us, tokens=1, impl="mine", **fields):
    return Trial(impl, {"tokens": tokens}, {"BLOCK": block}, "timed", us, **fields)


def blocks(html):
    return [int(block) for block in re.findall(r'data-row="mine\(BLOCK=(\d+)\)"', html)]


def test_500_configs_are_sorted_by_the_chosen_size_and_the_chosen_one_is_always_drawn():
    trials = [trial(n, us, tokens) for n in range(500) for tokens, us in ((1, 1 + n), (64, 1000 - n))]
    random.Random(0).shuffle(trials)
    assert blocks(SpeedMap(trials, "tokens", "mine(BLOCK=7)", 1).html()) == list(range(500))
    short = SpeedMap(trials, "tokens", "mine(BLOCK=7)", 64).html(max_rows=2)
    assert (blocks(short), short.count("outline:"), "and 497 more configs" in short) == ([499, 498, 7], 1, True)


def test_a_rough_time_does_not_beat_its_implementations_winner():
    winner, lucky, other = trial(1, 5.0, is_winner=True), trial(2, 4.9), trial(3, 4.95, impl="other")
    assert (fastest([winner, lucky]), fastest([winner, lucky, other])) == (winner, other)
