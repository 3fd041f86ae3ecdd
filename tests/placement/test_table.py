import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_serve.adapters.versions import AdapterVersion, Binding, Target
from lora_serve.placement.hash_slots import Affinity, assign_hash_slots
from lora_serve.placement.table import Placement, PlacementTable, TableLog
from tests.placement.common import bound, info


def catch_up(table, log):
    for update in log.since(table.version):
        table = table.apply(pickle.loads(pickle.dumps(update)))
    return table


NAMES, DIGESTS, REPLICAS = st.sampled_from("abcd"), st.sampled_from("XYZ"), st.sampled_from("pqr")
PLACEMENTS = st.builds(
    Placement, st.lists(REPLICAS, min_size=1, unique=True).map(tuple), st.booleans()
)
INFOS = DIGESTS.map(info)
BINDINGS = st.builds(
    Binding,
    st.none() | INFOS,
    st.lists(INFOS.map(lambda old: AdapterVersion(old, 0)), max_size=2, unique=True).map(tuple),
    st.lists(st.builds(Target, NAMES, st.none() | INFOS, st.just(1)), max_size=2).map(tuple),
)
CHANGES = st.one_of(
    st.tuples(st.just("bind"), st.dictionaries(NAMES, BINDINGS)),
    st.tuples(st.just("unbind"), NAMES),
    st.tuples(st.just("set_replicas"), st.sets(REPLICAS)),
    st.tuples(st.just("place"), st.dictionaries(DIGESTS, PLACEMENTS)),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(CHANGES, st.booleans()), max_size=30))
def test_a_receiver_ends_with_the_controllers_table_however_often_it_polls(steps):
    log, received, names = TableLog(epoch=1, num_kept_updates=3), PlacementTable(), {}
    for (method, argument), polls in steps:
        table = log.bind({}, [argument]) if method == "unbind" else getattr(log, method)(argument)
        if method == "bind":
            names |= argument
        elif method == "unbind":
            names.pop(argument, None)

        assert dict(table.names.items()) == names
        for digest in "XYZ":
            aliases = sorted(name for name in names if info(digest) in names[name].served)
            histories = [old.info for binding in names.values() for old in binding.versions]
            assert table.keeps(digest) == bool(aliases or info(digest) in histories)
            assert table.names_of(digest) == aliases
            assert table.info(digest) == (info(digest) if aliases else None)
        for digest, placement in table.placements.items():
            assert (
                table.info(digest)
                and placement.replicas
                and set(placement.replicas) <= set(table.replicas)
            )
        if polls:
            received = catch_up(received, log)
            assert received == table and received.replicas == table.replicas
    assert catch_up(received, log) == log.table


def test_a_table_that_is_in_use_does_not_change():
    log = TableLog(epoch=1)
    before = log.bind({"a": bound("X")})
    log.bind({"a": bound("Y")})
    assert before.names["a"] == bound("X") and before.info("Y") is None


def test_a_change_that_changes_nothing_makes_no_version():
    log = TableLog(epoch=1)
    for _ in range(2):
        log.bind({"a": bound("X"), "unread": Binding()}, unbind=["never bound"])
        log.set_replicas(["p"])
        log.place({"X": Placement(("p",), pinned=True)})
        assert log.table.version == (1, 4)
    assert log.since(log.table.version) == []


def test_a_new_epoch_replaces_the_table_even_at_the_same_number():
    old, new = TableLog(epoch=1), TableLog(epoch=2)
    old.bind({"gone": bound("X")})
    new.bind({"kept": bound("Y")})
    assert new.table.version > old.table.version
    assert list(catch_up(old.table, new).names) == ["kept"]


def test_a_skipped_update_is_refused():
    log = TableLog(epoch=1)
    start = log.table
    log.bind({"a": Binding()})
    log.bind({"b": Binding()})
    with pytest.raises(ValueError, match="cannot apply"):
        start.apply(log.since(start.version)[1])


def test_an_adapter_is_placed_until_its_last_name_goes():
    log = TableLog(epoch=1)
    log.set_replicas(["p"])
    log.bind({"a": bound("X"), "b": bound("X")})
    log.place({"X": Placement(("p",), pinned=True)})
    assert log.bind({}, ["a"]).pins("p") == [info("X")]
    assert log.bind({"c": bound("X")}, unbind=["b"]).pins("p") == [info("X")]
    assert log.bind({"c": bound("Y")}).pins("p") == []


def test_a_replica_prefetches_its_pins_first():
    log = TableLog(epoch=1)
    log.set_replicas("pq")
    log.bind({digest: bound(digest) for digest in "WXYZ"})
    wide, here, there = ("p", "q"), ("p",), ("q",)
    places = {"W": (wide, False), "X": (here, True), "Y": (wide, True), "Z": (there, True)}
    table = log.place({digest: Placement(*place) for digest, place in places.items()})
    assert table.prefetches("p") == [info("Y"), info("X"), info("W")]
    assert table.pins("p") == [info("Y"), info("X")]
    assert table.pins("stranger") == []


def test_binding_one_name_among_100000_copies_and_sends_next_to_nothing():
    log = TableLog(epoch=1)
    before = log.bind({f"name {i}": bound(f"digest {i}") for i in range(100_000)})
    tracemalloc.start()
    log.bind({"new": bound("X")})
    received = catch_up(before, log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert received.names["new"] == bound("X")
    assert peak < 50_000
    assert len(pickle.dumps(log.since(before.version))) < 700


def homes(hash_slots):
    affinity = Affinity(hash_slots)
    return [affinity.ranked(f"digest {i}")[0] for i in range(8000)]


def test_homes_are_even_and_only_a_lost_replicas_adapters_move():
    hash_slots = assign_hash_slots({}, "abcdefgh")
    before = homes(hash_slots)
    assert all(880 < count < 1120 for count in Counter(before).values())

    moves = Counter(
        move for move in zip(before, homes(assign_hash_slots(hash_slots, "abdefgh")), strict=True)
    )
    assert {old for old, new in moves if old != new} == {"c"}
    assert all(100 < moves["c", new] < 190 for new in "abdefgh")
    assert homes(assign_hash_slots(hash_slots, "abdefghz")) == [
        home.replace("c", "z") for home in before
    ]


def test_another_process_finds_the_same_homes():
    code = (
        "from lora_serve.placement.hash_slots import *\n"
        "print(Affinity(assign_hash_slots({}, 'abcdefgh')).ranked('X'))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert printed.strip() == str(Affinity(assign_hash_slots({}, "abcdefgh")).ranked("X"))
