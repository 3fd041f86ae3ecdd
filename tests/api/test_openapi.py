"""Requests generated from the OpenAPI document never meet a server error."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode


@pytest.mark.parametrize("mode", [GenerationMode.POSITIVE, GenerationMode.NEGATIVE])
@pytest.mark.parametrize(
    "examples",
    [pytest.param(15, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.exhaustive)],
)
def test_schemathesis_finds_no_server_error(scripted, mode, examples):
    document = schemathesis.openapi.from_url(f"{scripted.url}/openapi.json")
    document.validate()
    statuses = Counter()

    def check(case):
        # Otherwise nearly every case would end at the 404 for its model.
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body = case.body | {"model": "base"}
        response = case.call()
        assert response.status_code < 500, response.text
        statuses[response.status_code] += 1

    brief = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for result in document.get_all_operations():
        operation = result.ok()
        if mode == GenerationMode.POSITIVE or operation.body:
            brief(given(operation.as_strategy(generation_mode=mode))(check))()
    assert statuses[400]
    assert scripted.service.requests or mode == GenerationMode.NEGATIVE
