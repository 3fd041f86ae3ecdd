"""Small tokenizers of the two common styles, saved as transformers saves them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

CORPUS = [
    "the quick brown fox jumps over the lazy dog",
    "naïve café,  日本語 の 本",
    "stop here. then go on\n",
] * 3
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TAGS = (
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|tool_call|>", "<|/tool_call|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
)
"""The tags of calls and of thinking that are one token in some family."""


def save_byte_level(folder, chat_template=CHATML, special=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310,
        initial_alphabet=alphabet,
        special_tokens=["<s>", "</s>", *special],
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<added é>"])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def save_sentencepiece(folder, chat_template=CHATML):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("o", "p"), ("▁", "s"), ("▁", "日")]
    pieces = [
        *("<unk>", "<s>", "</s>"),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz.日\ufffd",
        *("".join(pair) for pair in merges),
    ]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


# Of the real templates, these have only what tells the formats apart: the tags and the tool role.
HERMES = (
    "{% if tools %}<s>system\n{{ tools | tojson }} Call in <tool_call></tool_call>.</s>\n"
    "{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}</s>\n"
    "{% endfor %}<s>assistant\n"
)
LLAMA_3 = (
    "{{ tools | tojson }}{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}"
    "{% endfor %}</s>{% endfor %}"
)
ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def save_changed(folder, **parts):
    """The byte-level tokenizer, with some parts of its tokenizer.json replaced."""
    file = save_byte_level(folder) / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | parts))
    return folder


def replacing(pattern, content, times=1):
    step = {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
    return {"type": "Sequence", "normalizers": [step] * times}


def save_words(folder, decoder):
    """A tokenizer with no tokens for bytes. llguidance does not know its decoder."""
    words = ["[UNK]", "a", "\u2581the", "##s", "\ufffd", "."]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.decoder = decoder
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder
