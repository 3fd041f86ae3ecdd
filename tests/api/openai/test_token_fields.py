"""The fields by which trainers and evaluators get tokens: ids, scores and offsets."""

import pytest
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

from lora_serve.errors import GenerationError
from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import adapter
from tests.api.serving import events_of
from tests.text.vocabularies import save_byte_level
from tests.tiny import reference_logprobs

PROMPT = [5, 6, 7, 8]


def generate(server, sampling, **fields):
    body = {"token_ids": PROMPT, "sampling_params": sampling, **fields}
    return server.http.post("/inference/v1/generate", json=body)


def assert_scores_prompt(scored, token_ids, expected, num_alternatives):
    assert scored[0] is None
    for row, token_id, candidates in zip(expected, token_ids[1:], scored[1:], strict=False):
        likeliest = row.topk(num_alternatives).indices.tolist()
        assert list(candidates) == list(map(str, dict.fromkeys([token_id, *likeliest])))
        for key, candidate in candidates.items():
            assert candidate["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-3)
            rank = likeliest.index(int(key)) + 1 if int(key) in likeliest else None
            assert candidate["rank"] == rank
    assert len(scored) == len(token_ids)


def test_generate_gives_the_tokens_of_completions_and_the_scores_of_peft(real, folders):
    sampling = {"n": 2, "seed": 3, "max_tokens": 5, "min_tokens": 5, "logprobs": 2}
    response = generate(real, sampling | {"prompt_logprobs": 3}, model="wide", request_id="r")
    reply = response.raise_for_status().json()
    completion = real.complete(model="wide", prompt=PROMPT, return_token_ids=True, **sampling)
    assert response.headers["x-adapter-digest"] == completion.json()["system_fingerprint"]
    assert (reply["request_id"], reply["usage"]["completion_tokens"]) == ("r", 10)

    for choice, same in zip(reply["choices"], completion.json()["choices"], strict=True):
        assert (choice["token_ids"], choice["finish_reason"]) == (same["token_ids"], "length")
        expected = reference_logprobs(folders["base"], folders["wide"], PROMPT + same["token_ids"])
        assert_scores_prompt(reply["prompt_logprobs"], PROMPT, expected, 3)
        entries = choice["logprobs"]["content"]
        assert [entry["token"] for entry in entries] == [f"token_id:{i}" for i in same["token_ids"]]
        for row, entry in zip(expected[len(PROMPT) - 1 : -1], entries, strict=True):
            token_ids = dict.fromkeys([entry["token_id"], *row.topk(2).indices.tolist()])
            assert [top["token_id"] for top in entry["top_logprobs"]] == list(token_ids)
            for top in (entry, *entry["top_logprobs"]):
                assert top["logprob"] == pytest.approx(row[top["token_id"]].item(), abs=1e-3)


def test_generate_streams_and_says_what_stopped_it(scripted):
    token_ids = scripted.service.tokenizer.encode("ABC")
    scripted.service.say("ABC")
    for sampling, reason in [({}, None), ({"stop": "B"}, "B")]:
        (choice,) = generate(scripted, sampling).json()["choices"]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", reason)

    options = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    first, last, usage, done = events_of(
        generate(scripted, {"stop_token_ids": token_ids[1:]}, **options)
    )
    assert (first["prompt_token_ids"], first["choices"][0]["token_ids"]) == (PROMPT, token_ids[:1])
    assert last["choices"][0]["stop_reason"] == token_ids[1] and "prompt_token_ids" not in last
    assert (usage["usage"]["completion_tokens"], done) == (2, "[DONE]")


@pytest.mark.parametrize(
    ("sampling", "fields", "param"),
    [
        ({}, {"token_ids": []}, "token_ids"),
        ({}, {"output_mode": "text"}, "output_mode"),
        ({"bad_words": ["x"]}, {}, "sampling_params.bad_words"),
        ({"logprobs": 21}, {}, "sampling_params.logprobs"),
    ],
)
def test_generate_names_what_it_refuses(scripted, sampling, fields, param):
    response = generate(scripted, sampling, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_prompt_logprobs_are_in_the_choice_of_a_completion_and_atop_a_chat(real, folders):
    def scores_of(token_ids):
        return reference_logprobs(folders["base"], folders["mlp"], token_ids)

    fields = {"model": "mlp", "max_tokens": 1, "return_tokens_as_token_ids": True}
    for num_scored, num_echoed in [(1, 4), (4, 1)]:
        asked = {"prompt_logprobs": num_scored, "echo": True, "logprobs": num_echoed}
        (choice,) = real.complete(prompt=PROMPT, **fields, **asked).json()["choices"]
        assert_scores_prompt(choice["prompt_logprobs"], PROMPT, scores_of(PROMPT), num_scored)
        assert choice["logprobs"]["tokens"][:4] == [f"token_id:{i}" for i in PROMPT]
        likeliest = scores_of(PROMPT)[0].topk(num_echoed).indices.tolist()
        names = {f"token_id:{i}" for i in (*likeliest, PROMPT[1])}
        assert choice["logprobs"]["top_logprobs"][1].keys() == names

    fields |= {"prompt_logprobs": 0, "logprobs": True, "return_token_ids": True}
    reply = real.chat(**fields).json()
    (choice,) = reply["choices"]
    token_ids = choice["prompt_token_ids"]
    assert reply["prompt_token_ids"] == token_ids
    assert_scores_prompt(reply["prompt_logprobs"], token_ids, scores_of(token_ids), 0)
    assert choice["logprobs"]["content"][0]["token"] == f"token_id:{choice['token_ids'][0]}"
    streamed = events_of(real.chat(**fields, stream=True))
    for name in ("prompt_logprobs", "prompt_token_ids"):
        assert (streamed[0][name], name in streamed[-2]) == (reply[name], len(streamed) == 2)


@pytest.mark.parametrize("change", ["end token", "NFC", "trimmed spaces"])
def test_echo_gives_offsets_in_the_text_as_it_was_sent(scripted, tmp_path, change):
    reference = AutoTokenizer.from_pretrained(save_byte_level(tmp_path))
    backend = reference.backend_tokenizer
    backend.post_processor = None
    backend.normalizer = normalizers.NFC() if change == "NFC" else None
    text = "cafe\u0301 is the sea"
    expected = [start for start, _ in reference(text, return_offsets_mapping=True).offset_mapping]
    assert {5, 8, 12} <= set(expected)
    if change == "end token":
        tags = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=tags)
        expected = [0, *expected, len(text)]
    elif change == "trimmed spaces":
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    reference.save_pretrained(tmp_path)
    assert len(Tokenizer(tmp_path).encode(text)) == len(expected)

    own = scripted.service.adapters["own"] = adapter(change, has_tokenizer=True)
    scripted.service.folders[own.digest] = tmp_path
    response = scripted.complete(model="own", prompt=text, echo=True, logprobs=0, max_tokens=1)
    assert response.json()["choices"][0]["logprobs"]["text_offset"] == [*expected, len(text)]


def test_a_stream_of_tokens_tells_of_its_failure(scripted):
    scripted.service.misbehave(2, GenerationError("the logits are not finite"))
    *_, failure, end = events_of(generate(scripted, {}, stream=True))
    assert (failure["error"]["code"], end) == ("generation_failed", "[DONE]")
