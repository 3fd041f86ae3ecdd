"""POST /classify in front of the real engine."""

import pytest

from lora_serve.text.tokenizer import Tokenizer
from tests import tiny
from tests.adapters.zoo import update_json
from tests.api.engine_service import EngineService
from tests.api.serving import serving
from tests.api.tenants.keys import bearer, client_of, write_keys
from tests.classifiers import make_classifier, reference_logits

LABELS = ["safe", "unsafe", "</script>\u2028"]
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def model(folders):
    return folders["base"]


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("classifiers")
    qlora = tiny.make_adapter(root / "qlora", model)
    update_json(qlora / "adapter_config.json", base_model_name_or_path="unsloth/tiny-bnb-4bit")
    return {
        "guard": make_classifier(
            root / "guard", model, 3, config={"id2label": dict(enumerate(LABELS))}
        ),
        "router": make_classifier(root / "router", model, 600, seed=1),
        "qlora": qlora,
    }


@pytest.fixture(scope="module")
def server(model, adapters):
    with (
        EngineService(model, adapters, max_model_len=512, kernel_backend="portable") as service,
        serving(service, Tokenizer(model)) as server,
    ):
        yield server


def classify(server, model="guard", **fields):
    return server.http.post("/classify", json={"model": model, **fields})


def test_the_reply_has_vllms_shape_and_pefts_probabilities(server, model, adapters):
    response = classify(server, input=["Hello there", [1, 2, 3]], request_id="r1", user=7)
    body = response.json()
    expected = reference_logits(model, adapters["guard"], [b"Hello there", [1, 2, 3]]).softmax(1)
    assert body == {
        "id": "classify-r1",
        "object": "list",
        "created": body["created"],
        "model": "guard",
        "data": [
            {
                "index": index,
                "label": LABELS[probs.argmax()],
                "probs": pytest.approx(probs.tolist(), abs=1e-5),
                "num_classes": 3,
            }
            for index, probs in enumerate(expected)
        ],
        "usage": {"prompt_tokens": 14, "completion_tokens": 0, "total_tokens": 14},
    }
    digest = server.http.get("/v1/models/guard").json()["digest"]
    assert response.headers["X-Adapter-Digest"] == digest


@pytest.mark.parametrize(
    ("fields", "token_ids"),
    [
        ({"input": "abcdef", "truncate_prompt_tokens": 2}, b"ab"),
        ({"input": "abcdef", "truncate_prompt_tokens": 2, "truncation_side": "left"}, b"ef"),
        ({"input": [9] * 600, "truncate_prompt_tokens": -1}, [9] * 512),
        ({"messages": CHAT}, [256, *b"user\nhi", 257]),
        (
            {"messages": CHAT, "add_generation_prompt": True},
            [256, *b"user\nhi", 257, 256, *b"assistant\n"],
        ),
    ],
)
def test_which_tokens_are_classified(server, model, adapters, fields, token_ids):
    body = classify(server, use_activation=False, **fields).json()
    expected = reference_logits(model, adapters["guard"], [token_ids])[0].tolist()
    assert body["data"][0]["probs"] == pytest.approx(expected, abs=1e-4)
    assert body["usage"]["prompt_tokens"] == len(token_ids)


def test_a_large_reply_and_labels_without_names(server):
    data = classify(server, "router", input=[[token] for token in range(40)]).json()["data"]
    assert [item["index"] for item in data] == list(range(40))
    assert {(item["label"], item["num_classes"]) for item in data} == {(None, 600)}
    assert [sum(item["probs"]) for item in data] == pytest.approx([1] * 40)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model": "base", "input": "hi"}, "the base model generates text"),
        ({"model": "qlora", "input": "hi"}, "this adapter generates text"),
        ({}, "either input or messages"),
        ({"input": "hi", "messages": CHAT}, "either input or messages"),
        ({"input": []}, "at least one token"),
        ({"input": ["hi", ""]}, "at least one token"),
        ({"input": [259]}, "outside the vocabulary"),
        ({"input": [9] * 600}, "context length is 512"),
        ({"input": "hi", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "hi", "padding": "max_length"}, "padding"),
        ({"input": "hi", "temperature": 0}, "temperature"),
    ],
)
def test_a_bad_request_is_a_400(server, fields, reason):
    response = classify(server, **fields)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_no_protocol_lets_a_classifier_generate(server):
    lorax = {"inputs": "hi", "parameters": {"adapter_id": "guard"}}
    for response, status in (
        (server.complete(model="guard"), 400),
        (server.chat(model="guard", stream=True), 400),
        (server.http.post("/generate", json=lorax), 422),
    ):
        assert response.status_code == status
        assert "is a classifier, and cannot generate" in response.text


def test_the_model_card_has_the_labels_and_warns_of_another_base(server):
    cards = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
    assert (cards["guard"]["num_classes"], cards["guard"]["labels"]) == (3, LABELS)
    assert (cards["router"]["num_classes"], cards["router"]["labels"]) == (600, None)
    assert "--quantization nf4" in cards["qlora"]["warning"]
    assert "warning" not in cards["guard"]
    assert server.complete(model="qlora").status_code == 200


def test_a_tenants_inputs_are_limited_logged_and_counted(server, model, tmp_path, caplog):
    def classify(inputs):
        return acme.post("/classify", json={"model": "guard", "input": inputs})

    caplog.set_level("INFO", "lora_serve")
    settings = write_keys(tmp_path / "keys.yaml", acme={"models": "guard", "max_concurrent": 2})
    with (
        serving(server.service, Tokenizer(model), **settings) as guarded,
        client_of(guarded, "acme") as acme,
    ):
        digest = classify([[5, 6, 7], [8]]).headers["x-adapter-digest"]
        assert classify([[5], [6], [7]]).status_code == 429
        metrics = guarded.http.get("/metrics", headers=bearer("admin")).text
    assert 'tenant_tokens_total{kind="prompt",tenant="acme"} 4.0' in metrics
    assert 'time_to_first_token_seconds_count{model="guard"} 2.0' in metrics
    assert f"tenant=acme model=guard digest={digest} prompt_tokens=4 " in caplog.text
