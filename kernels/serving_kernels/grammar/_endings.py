"""Reject a grammar that could force a request to generate text forever.

xgrammar compiles `root ::= "a" root`, but its search for the jump-forward string then runs out of memory. That string
is never longer than the shortest way to finish the grammar, so limiting the shortest match also limits the search.
"""

import collections
import heapq
import re
from dataclasses import dataclass, field

import xgrammar

from ._limits import CLASS, STRING, unquote

MAX_SHORTEST = 1_000_000

_RULE = re.compile(r"^([^\s\[]+).*? ::= (.*)$", re.MULTILINE)
_ELEMENT = re.compile(
    rf"(?P<string>{STRING})|(?P<class>{CLASS})\*?|(?P<bar>\|)|(?P<lookahead>\(=)"
    rf"|(?P<name>[\w.-]++)(?:\{{(?P<count>\d+)[^}}]*\}}|(?P<arguments>\((?:{STRING}|[^\")])*+\)))?"
)


@dataclass
class _Alternative:
    rule: str
    length: int = 0
    unknown: collections.Counter[str] = field(default_factory=collections.Counter)  # rules not yet in `length`


def check(name: str, grammar: xgrammar.Grammar) -> None:
    alternatives = _resolved(_alternatives(grammar))
    if any(alternative.length > MAX_SHORTEST for alternative in alternatives):
        raise ValueError(f"{name} has a part whose shortest match is above the limit of {MAX_SHORTEST} characters")
    if endless := [alternative for alternative in alternatives if alternative.unknown]:
        raise ValueError(f"{name} has a part that can never end: rule {next(iter(endless[0].unknown))} always recurses")


def _alternatives(grammar: xgrammar.Grammar) -> list[_Alternative]:
    """xgrammar prints each rule as a flat choice of sequences, or as one macro."""
    rules = dict(_RULE.findall(str(grammar)))
    alternatives = []
    for rule, body in rules.items():
        alternatives.append(_Alternative(rule))
        for element in _ELEMENT.finditer(body):
            if element["lookahead"]:
                break
            if element["bar"]:
                alternatives.append(_Alternative(rule))
            elif element["string"]:
                alternatives[-1].length += len(unquote(element["string"]))
            elif element["class"]:
                alternatives[-1].length += not element[0].endswith("*")
            elif element["name"] == "Regex" and element["arguments"]:
                alternatives[-1].length += _shortest_of_regex(element["arguments"])
            elif element["name"] in rules and (count := int(element["count"] or 1)):
                alternatives[-1].unknown[element["name"]] += count
    return alternatives


def _shortest_of_regex(arguments: str) -> int:
    regex = unquote(re.findall(STRING, arguments)[0])
    if "{" not in regex:  # without counted repeats, the shortest match is no longer than the regex
        return 0
    try:
        grammar = xgrammar.Grammar.from_regex(regex)
    except RuntimeError:  # the Regex macro has its own parser, which accepts a little more
        return 0
    return min(alternative.length for alternative in _resolved(_alternatives(grammar)) if alternative.rule == "root")


def _resolved(alternatives: list[_Alternative]) -> list[_Alternative]:
    """Add each rule's shortest length to the alternatives that use it, shortest first (Dijkstra's algorithm)."""
    users = collections.defaultdict(list)
    for alternative in alternatives:
        for rule in alternative.unknown:
            users[rule].append(alternative)
    ready = sorted((alternative.length, alternative.rule) for alternative in alternatives if not alternative.unknown)
    while ready:
        length, rule = heapq.heappop(ready)
        for user in users.pop(rule, ()):
            user.length += min(length, MAX_SHORTEST + 1) * user.unknown.pop(rule)
            if not user.unknown:
                heapq.heappush(ready, (user.length, user.rule))
    return alternatives
