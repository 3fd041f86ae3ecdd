"""Two replicas, and where their adapters go. Demand has a memory, so one test has the server."""

import random
import shutil
from operator import itemgetter

from tests.cluster.server import all_at_once, eventually, serving


def settled(server, num_requests):
    """Return the replicas, once they have reported so many requests and the table stands still."""
    eventually(lambda: sum(replica["requests"] for replica in server.replicas()) == num_requests)
    placement_of = itemgetter("id", "version", "pinned", "loads")
    history = []

    def is_steady():
        history.append(list(map(placement_of, server.replicas())))
        return len(history) > 15 and history[-15] == history[-1]

    eventually(is_steady)
    return server.replicas()


def test_placement_is_blind_to_order_and_a_hot_adapter_spreads(model, sources, expected, tmp_path):
    wanted = {"base": expected(None)}
    for name, source in zip("abcd", sources, strict=False):
        shutil.copytree(source, tmp_path / name)
        wanted[name] = expected(source)
    trace = ["a"] * 24 + ["b"] * 12 + ["base"] * 6 + ["c"] * 2 + ["d"]
    random.Random(0).shuffle(trace)

    with serving(model, "--adapter-dir", tmp_path, replicas=2) as server:
        assert all_at_once(server.bits, trace) == [wanted[name] for name in trace]
        burst = settled(server, len(trace))
        assert [server.bits(name) for name in trace] == [wanted[name] for name in trace]
        sequence = settled(server, 2 * len(trace))
        for first, second in zip(burst, sequence, strict=True):
            assert set(first["pinned"]) == set(second["pinned"]) == {"a", "b"}
            assert (second["loads"], second["evictions"]) == (len(second["resident"]), 0)

        assert server.load("a", "d", load_inplace=True).is_success
        # The controller may hear of the first thirty only when all have been served.
        assert all(server.bits("a") == wanted["d"] for _ in range(30))
        before = settled(server, 2 * len(trace) + 30)
        assert all(server.bits("a") == wanted["d"] for _ in range(30))
        after = settled(server, 2 * len(trace) + 60)
        for old, new in zip(before, after, strict=True):
            assert new["requests"] > old["requests"]
