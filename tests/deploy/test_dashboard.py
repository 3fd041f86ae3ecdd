"""The Grafana dashboard asks only for metrics and labels that a server reports."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.text.vocabularies import save_byte_level

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
VARIABLES = DASHBOARD["templating"]["list"]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The label sets of each metric, after one request."""
    tokenizer = Tokenizer(save_byte_level(tmp_path_factory.mktemp("tokenizer")))
    with serving(ScriptedService(tokenizer), tokenizer) as server:
        server.complete()
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    by_name = defaultdict(list)
    for sample in (sample for family in families for sample in family.samples):
        by_name[sample.name].append(sample.labels | {"instance": "Prometheus adds this"})
    return dict(by_name)


def labels_named_in(query, legend):
    groupings = re.findall(r"by \((.+?)\)", query) + re.findall(r", (\w+)\)$", query)
    grouped = {label for grouping in groupings for label in grouping.split(", ")}
    matched = re.findall(r'(\w+)=~?"', query)
    return {*grouped, *matched, *re.findall(r"{{(\w+)}}", legend)}


def test_every_query_names_real_metrics_and_their_labels(samples):
    queries = [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]
    queries += [(variable["query"], "") for variable in VARIABLES if variable["type"] == "query"]
    for query, legend in queries:
        names = re.findall(r"lora_serve_\w+", query)
        assert names, query
        for name in names:
            assert name in samples, query
            assert labels_named_in(query, legend) <= samples[name][0].keys(), query
            for label, value in re.findall(r'(\w+)="(\w+)"', query):
                assert value in {labels[label] for labels in samples[name]}, query


def test_every_panel_reads_one_ingress_through_defined_variables():
    """Each ingress reports the whole cluster, so a sum over several would count all twice."""
    defined = {variable["name"] for variable in VARIABLES} | {"__rate_interval", "__range"}
    for query in (target["expr"] for target in TARGETS):
        assert query.count("lora_serve_") == query.count('instance="$instance"'), query
        assert set(re.findall(r"\$(\w+)", query)) <= defined, query
