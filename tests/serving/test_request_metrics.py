"""The counts of one ingress."""

from lora_serve.serving.request_metrics import MAX_MODEL_LABELS, RequestMetrics


def test_labels_are_bounded():
    traffic = RequestMetrics()
    labels = [traffic.count_request(f"adapter-{i}") for i in [*range(1000), 0]]
    assert len(traffic.requests) == MAX_MODEL_LABELS + 1
    assert labels[-2:] == ["(other)", "adapter-0"]
    assert traffic.requests.total() == 1001
