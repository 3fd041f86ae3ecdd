"""Every message arrives as it was sent, with its declared types."""

import math

import msgspec
import pytest

from lora_serve import errors
from lora_serve.adapters.storage.stored_files import DamagedCopyError
from lora_serve.adapters.versions import AdapterVersion, Binding, Target
from lora_serve.cluster.transport.codec import encode, make_decoder
from lora_serve.cluster.transport.messages import (
    Crash,
    Heartbeat,
    Outputs,
    Poll,
    StreamMessage,
    SyncResponse,
)
from lora_serve.engine.request import Output, Token
from lora_serve.identity import AdapterInfo
from lora_serve.placement.table import Placement, PlacementTable, TableLog, Version
from lora_serve.registry.sources.ingest import UnreadableSourceError
from lora_serve.serving.metering.request_metrics import RequestMetrics
from tests.cluster.without_ray import ingress_report, replica_report


def sent(message, message_type):
    return make_decoder(message_type).decode(encode(message))


def sent_error(error):
    ((_, output),) = sent(Outputs([(0, Output("id", error=error))]), StreamMessage).by_call
    return output.error


def test_log_probabilities_keep_every_bit():
    top = ((5, -0.1 - 0.2), (6, -math.inf), (7, -5e-324))
    output = Output("id", (Token(5, -1 / 3, top), Token(9)), "stop", (Token(2, -2.5),), 16, 3, 2)
    for message in (Outputs([(7, output)]), Heartbeat(), Crash([7])):
        assert repr(sent(message, StreamMessage)) == repr(message)


@pytest.mark.parametrize(
    ("kind", "received_kind"),
    [
        (errors.RequestError, errors.RequestError),
        (errors.GenerationError, errors.GenerationError),
        (DamagedCopyError, DamagedCopyError),
        (UnreadableSourceError, errors.AdapterError),
    ],
)
def test_an_error_keeps_its_text_and_the_kind_that_receivers_know(kind, received_kind):
    error = sent_error(kind("a lone \ud800 surrogate", "prompt"))
    assert type(error) is received_kind
    assert (str(error), error.param) == ("a lone \ud800 surrogate", "prompt")


def test_an_error_of_no_known_kind_is_not_built():
    data = encode(Outputs([(0, Output("id", error=errors.ConfigError("text")))]))
    with pytest.raises(msgspec.ValidationError, match="no kind of error"):
        make_decoder(StreamMessage).decode(data.replace(b"ConfigError", b"SyntaxError"))


def test_reports_arrive_whole_and_their_metrics_still_add_up():
    metrics = RequestMetrics()
    metrics.count_reply(200)
    metrics.count_request("Málaga").first_token.observe(0.3)
    busy = ingress_report(
        arrivals=["a", None], digests_in_use=frozenset("a"), load={"r": 2}, metrics=metrics
    )
    for report in (replica_report(resident=frozenset("ab")), busy):
        poll = Poll("member", Version(1, 2), report)
        received = sent(poll, Poll)
        assert received == poll
    assert received.report.metrics.plus([metrics]).replies == {200: 2}


def test_a_table_is_rebuilt_from_its_updates_or_whole():
    info = AdapterInfo("digest", 10, 3, True, (1, 2), "DoRA")
    log = TableLog(epoch=1)
    start = log.table
    targets = (Target("a", info, 0.5), Target("b", None, 1.0), Target(None, None, 2.0))
    binding = Binding(info, (AdapterVersion(info, 17),), targets, info.digest, problem="cut short")
    log.bind({"a": binding, "unread": Binding(), "gone": Binding()})
    log.set_replicas(["first", "second"])
    log.place({"digest": Placement(("first",), pinned=True, by_operator=True)})
    log.bind({}, ["gone"])
    for table in (start, PlacementTable()):
        response = SyncResponse(log.since(table.version), resident={"first": frozenset(["digest"])})
        received = sent(response, SyncResponse)
        assert received == response
        for update in received.updates:
            table = table.apply(update)
        assert table == log.table
