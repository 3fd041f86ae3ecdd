"""`SEQ_CLS` adapters through the engine, beside generation, against PEFT."""

import random
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch

from lora_serve import LoraServeError
from lora_serve.cli import main
from lora_serve.engine.admission import CLASSIFYING, admit
from lora_serve.identity import Classifier
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE
from tests import quantized, tiny
from tests.adapters.zoo import DROP, PREFIX, prompt
from tests.classifiers import make_classifier, reference_logits
from tests.local import LocalLLM, greedy
from tests.tiny_configs import FAMILIES, WRAPPERS

PROMPTS = [prompt(200), [5], list(range(40, 97))]
SCORE = f"{PREFIX}score.weight"
GUARD = {"id2label": {0: "safe", 1: "unsafe", 2: "unsure"}}
SAMPLE = ("llama", "gpt2", "granite", "mixtral", "qwen3_5_text", "gemma4_text", "gemma3")


@pytest.fixture(scope="module")
def guard(llama):
    return make_classifier(llama.new_folder(), llama.folder, 3, config=GUARD)


@pytest.fixture(scope="module")
def llm(llama):
    with LocalLLM(llama.folder, kernel_backend="portable") as llm:
        yield llm


def logits_of(llm, prompts, folder):
    return torch.tensor(
        [each.probs for each in llm.classify(prompts, folder, use_activation=False)]
    )


def assert_logits_match(llm, model_folder, folder, prompts=PROMPTS, vocab_size=None):
    expected = reference_logits(model_folder, folder, prompts, vocab_size)
    torch.testing.assert_close(logits_of(llm, prompts, folder), expected, rtol=0, atol=2e-4)
    assert expected.std() > 0.02


@pytest.mark.parametrize(
    ("number", "family"),
    [
        pytest.param(
            n, family, marks=pytest.mark.slow if family in SAMPLE else pytest.mark.exhaustive
        )
        for n, family in enumerate([*FAMILIES, *WRAPPERS])
    ],
)
def test_every_family(zoo, number, family):
    model = zoo(family)
    folder = make_classifier(model.new_folder(), model.folder, 1 + number % 5)
    with LocalLLM(model.folder, 1 + number % 2, max_num_batched_tokens=29) as llm:
        assert_logits_match(llm, model.folder, folder)


@pytest.mark.slow
def test_on_a_quantised_base(tmp_path):
    source = quantized.make_aligned_model(tmp_path / "source", "qwen2")
    folder, twin = quantized.quantize(source, tmp_path, "nf4_double")
    classifier = make_classifier(tmp_path / "classifier", twin, 4, use_dora=True)
    with LocalLLM(folder, 2) as llm:
        assert_logits_match(llm, twin, classifier)


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "overlap"), [(1, "0"), (2, "1")])
def test_it_shares_steps_with_generation_and_no_bit_changes(
    llama, guard, monkeypatch, shards, overlap
):
    """One classifier adds tokens that have no row in the head, and one neighbour drafts."""
    grown = make_classifier(llama.new_folder(), llama.folder, 70, seed=1, vocab_size=262)
    writers = [llama.adapter("plain"), llama.adapter("medusa_with_lora"), None]
    rng = random.Random(0)
    texts = [rng.choices(range(256), k=length) for length in (1, 30, 17, 64, 3, 45)]
    texts[1][-2:] = [261, 259]
    classifiers = [guard, grown] * 3
    with LocalLLM(llama.folder, shards, max_num_batched_tokens=23) as llm:
        alone = [
            logits_of(llm, [text], each)[0] for text, each in zip(texts, classifiers, strict=True)
        ]
        assert_logits_match(llm, llama.folder, grown, texts[1::2], vocab_size=262)
        written_alone = [llm.generate([prompt()], greedy(40), each)[0] for each in writers]

    monkeypatch.setenv(OVERLAP_VARIABLE, overlap)
    speculative = None if overlap == "1" else "ngram"
    with LocalLLM(llama.folder, shards, max_num_batched_tokens=41, speculative=speculative) as llm:
        # Every adapter is resident first, so that no request waits out the others.
        llm.generate([[1]] * 3, greedy(1), writers)
        llm.classify([[1]] * 2, classifiers[:2])
        writer_infos = llm._resolve_each(writers, 3)
        requests = [admit(prompt(), greedy(40), info, llm._limits) for info in writer_infos]
        for text, info in zip(texts, llm._resolve_each(classifiers, 6), strict=True):
            requests.append(admit(text, CLASSIFYING, info, llm._limits, task="classify"))
        outputs = run_together(llm, requests)
        without_medusa = [
            replace(each, id=f"{each.id}-again", cache_salt="again") for each in requests[2:]
        ]
        again = run_together(llm, without_medusa)
        plans = llm.executor.plans

    written = [[token for output in own for token in output.tokens] for own in outputs[:3]]
    assert written == [each.tokens for each in written_alone]
    assert [list(output.label_logits) for (output,) in outputs[3:]] == [x.tolist() for x in alone]
    assert [own[-1].label_logits for own in again] == [own[-1].label_logits for own in outputs[2:]]
    assert [token for output in again[0] for token in output.tokens] == written[2]
    assert any(plan.classified_rows and plan.drafters for plan in plans)
    assert any(plan.classified_rows and len(plan.pending_rows) for plan in plans) == (
        overlap == "1"
    )


def run_together(llm, requests):
    """Start requests of both kinds at once, and return each one's outputs."""
    outputs = {request.id: [] for request in requests}
    queue = SimpleQueue()
    with llm._router.listen(list(outputs), queue.put):
        llm._engine.add_requests(*requests)
        while not all(own and own[-1].is_last for own in outputs.values()):
            output = queue.get(timeout=120)
            outputs[output.request_id].append(output)
    return list(outputs.values())


def test_labels_probabilities_and_the_prefix_cache(llm, llama, guard):
    expected = reference_logits(llama.folder, guard, [PROMPTS[2]])[0]
    first, again = (llm.classify([PROMPTS[2]], guard)[0] for _ in range(2))
    assert first.probs == pytest.approx(expected.softmax(0).tolist(), abs=1e-5)
    assert first.label == GUARD["id2label"][expected.argmax().item()]
    assert again.cached_tokens == 48
    assert again.probs == pytest.approx(first.probs, abs=1e-5)


@pytest.mark.parametrize(
    ("num_labels", "problem_type", "activation"),
    [
        (1, None, torch.sigmoid),
        (3, "multi_label_classification", torch.sigmoid),
        (1, "regression", torch.clone),
    ],
)
def test_the_activation_follows_the_problem(llm, llama, num_labels, problem_type, activation):
    config = problem_type and {"problem_type": problem_type}
    folder = make_classifier(llama.new_folder(), llama.folder, num_labels, config=config)
    expected = activation(reference_logits(llama.folder, folder, PROMPTS[:1])[0])
    (result,) = llm.classify(PROMPTS[:1], folder)
    assert result.probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert config or result.label is None


def test_it_reads_the_last_token_that_is_not_padding(llm, llama, zoo):
    pad = tiny.PAD_TOKEN
    padded = [[7, pad, 8, 9, pad, pad], [pad, pad, pad], [pad, 7]]
    own = make_classifier(llama.new_folder(), llama.folder, 2, config={"pad_token_id": pad})
    assert_logits_match(llm, llama.folder, own, padded)
    assert llm.classify(padded, own)[0].prompt_token_ids == (7, pad, 8, 9)
    unpadded = llama.edited(own, files={"config.json": DROP})
    assert_logits_match(llm, llama.folder, unpadded, padded)

    gemma = zoo("gemma")
    assert (
        gemma.add(make_classifier(gemma.new_folder(), gemma.folder, 2)).classifier.pad_token_id
        == pad
    )


def test_a_conversation_ends_without_the_opening_of_a_reply(llm, guard):
    chat = [{"role": "user", "content": "hi"}]
    (result,) = llm.classify(chat, guard)
    assert result.prompt_token_ids == (tiny.START_TOKEN, *b"user\nhi", tiny.END_TOKEN)
    assert llm.classify([chat, chat], guard)[1].prompt_token_ids == result.prompt_token_ids
    assert llm.classify("hi", guard)[0].prompt_token_ids == tuple(b"hi")


def test_each_kind_is_refused_the_others_task(llm, llama, guard):
    plain = llama.adapter("plain")
    for call, reason in [
        (lambda: llm.generate("hi", adapter=guard), "is a classifier, and cannot generate"),
        (lambda: llm.classify("hi", plain), "this adapter generates text"),
        (lambda: llm.classify("hi", None), "the base model generates text"),
        (lambda: llm.classify("hi", {guard: 0.5, plain: 1}), "a classifier's head, so it cannot"),
        (lambda: llm.classify([[1] * 513], guard), "the prompt has 513 tokens$"),
    ]:
        with pytest.raises(LoraServeError, match=reason):
            call()
    assert len(llm.classify([[1] * 512], guard)[0].probs) == 3


def test_logits_that_overflow_fail_their_request(llm, llama, guard):
    huge = llama.edited(guard, tensors={SCORE: torch.full((3, 42), 3e38)})
    with pytest.raises(LoraServeError, match="not finite"):
        llm.classify("hi", huge)


def test_the_digest_covers_what_the_outputs_mean(llama, guard):
    info = llama.add(guard)
    assert info.classifier == Classifier(3, ("safe", "unsafe", "unsure"), "softmax", None)
    others = [
        {"id2label": {"2": "unsure", "1": "safe", "0": "unsafe"}},
        GUARD | {"problem_type": "regression"},
        GUARD | {"pad_token_id": 4},
        {},
    ]
    digests = {
        llama.add(llama.edited(guard, files={"config.json": each})).digest for each in others
    }
    assert len(digests - {info.digest}) == len(others)

    # As TRL's reward trainer saves it, and as older releases of PEFT and full checkpoints name it.
    original = {f"{PREFIX}score.original_module.weight": torch.ones(3, 42)}
    alike = [
        llama.edited(
            guard, files={"config.json": GUARD}, task_type=None, modules_to_save=["score"]
        ),
        llama.edited(
            guard, rename=lambda key: key.replace("score.", "score.modules_to_save.default.")
        ),
        llama.edited(guard, tensors=original),
    ]
    assert {llama.add(folder).digest for folder in alike} == {info.digest}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"task_type": "TOKEN_CLS"}, "only whole sequences"),
        ({"tensors": {f"{PREFIX}score.bias": torch.ones(3)}}, "score.bias cannot be applied"),
        ({"tensors": {SCORE: torch.ones(3, 40)}}, r"\[3, 40\].*another model"),
        ({"tensors": {SCORE: torch.ones(())}}, "another model"),
        ({"tensors": {SCORE: torch.ones(4097, 42)}}, "4,097 labels, over the limit"),
        ({"tensors": {f"{PREFIX}lm_head.weight": torch.ones(259, 42)}}, "both score and lm_head"),
        (
            {
                "tensors": {
                    SCORE: DROP,
                    f"{PREFIX}score.lora_A.weight": torch.ones(4, 42),
                    f"{PREFIX}score.lora_B.weight": torch.ones(3, 4),
                }
            },
            "score.weight is missing.*SEQ_CLS",
        ),
        ({"files": {"config.json": {"id2label": {"0": "a"}}}}, "each of the 3 outputs"),
        ({"files": {"config.json": {"id2label": list("abc")}}}, "each of the 3 outputs"),
        ({"files": {"config.json": {"id2label": dict.fromkeys("012")}}}, "must be texts"),
        ({"files": {"config.json": {"id2label": dict.fromkeys("012", "\ud800")}}}, "Unicode"),
        ({"files": {"config.json": {"id2label": dict.fromkeys("012", "x" * 30000)}}}, "the limit"),
        ({"files": {"config.json": {"problem_type": ["regression"]}}}, "problem_type"),
        ({"files": {"config.json": {"pad_token_id": "<pad>"}}}, "pad_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_by_name(llama, guard, change, reason):
    llama.assert_refuses(llama.edited(guard, **change), reason)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_check_describes_it_and_compares_it(zoo, capsys, family):
    model = zoo(family)
    folder = make_classifier(model.new_folder(), model.folder, 3, config=GUARD)
    flags = ["--against-peft", "--kernel-backend", "portable", "--dtype", "float32"]
    assert main(["check", str(model.folder), str(folder), *flags]) == 0
    report = capsys.readouterr().out
    assert "LoRA, a classifier's head\n" in report
    assert "3 ('safe', 'unsafe', 'unsure'), activation: softmax" in report
    assert "logits differ by at most" in report
