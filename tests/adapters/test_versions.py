"""How a digest's prefix and a route's user pick a version."""

from collections import Counter

import pytest

from lora_serve.adapters.versions import Target, choose_target, find_version, split_version
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo

USERS = [f"user {number}" for number in range(4000)]


def test_an_ambiguous_prefix_is_refused():
    twins = [AdapterInfo("a" * 12 + digit * 52, 1, 1) for digit in "01"]
    with pytest.raises(RequestError, match="2 versions of 'x@y'"):
        find_version(twins, split_version("x@y@" + "a" * 12))
    assert find_version(twins, split_version("x@" + "a" * 12 + "1")) is twins[1]
    assert find_version(twins, split_version("x@" + "a" * 11)) is None


def choices(route="route", users=USERS, **weights):
    targets = [Target(name, None, weight) for name, weight in weights.items()]
    return [choose_target(route, targets, user).name for user in users]


def test_users_are_split_by_weight():
    counts = Counter(choices(a=7, b=2.5, c=0.5, never=0))
    shares = {name: count / len(USERS) for name, count in counts.items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.25, "c": 0.05}, abs=0.02)


def test_a_growing_canary_only_gains_users_whatever_the_order_of_the_targets():
    moves = set(zip(choices(a=5, b=4, new=1), choices(new=5, b=4, a=5), strict=True))
    assert {after for before, after in moves if before != after} == {"new"}


def test_each_route_has_its_own_canaries():
    assert choices("one", a=1, b=1) != choices("another", a=1, b=1)


def test_any_text_is_a_user():
    assert choices(users=["\ud800", "\0"], a=1) == ["a", "a"]
