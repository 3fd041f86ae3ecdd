"""The counts of one ingress."""

import pytest

from lora_serve.serving.metering.request_metrics import (
    MAX_MODEL_LABELS,
    MIN_LABELS_PER_TENANT,
    Histogram,
    RequestMetrics,
)


def crowded(tenant=""):
    traffic = RequestMetrics()
    for i in [*range(1000), 0]:
        traffic.count_request(f"adapter-{i}", tenant)
    return traffic


def test_labels_are_bounded():
    models = crowded().models
    assert len(models) == MAX_MODEL_LABELS + 1
    assert models["adapter-0"].num_requests == 2
    assert models["(other)"].num_requests == 1000 - MAX_MODEL_LABELS


def test_one_tenant_cannot_take_all_labels():
    traffic = crowded("acme")
    for i in range(20):
        traffic.count_request(f"globex-{i}", "globex")
    assert sum(label.startswith("globex") for label in traffic.models) == MIN_LABELS_PER_TENANT


def test_a_freed_label_goes_to_the_next_name():
    traffic = crowded()
    traffic.forget(["adapter-1", "adapter-2", "(other)"])
    traffic.count_request("newcomer")
    assert traffic.models.keys() & {"adapter-1", "newcomer", "(other)"} == {"newcomer", "(other)"}


@pytest.mark.parametrize(
    ("samples", "share", "expected"),
    [
        ([], 0.5, None),
        ([0.3], 0.5, 0.375),
        ([0.0005, 0.3, 0.3, 0.3], 0.5, 0.25 + 0.25 / 3),
        ([0.0005, 0.2, 0.2, 0.2], 0.25, 0.001),
        ([0.2, 1000], 0.95, 300),
    ],
)
def test_quantiles_are_linear_within_a_bucket(samples, share, expected):
    histogram = Histogram()
    for seconds in samples:
        histogram.observe(seconds)
    assert histogram.quantile(share) == pytest.approx(expected)
