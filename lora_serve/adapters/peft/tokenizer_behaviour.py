"""What a tokenizer does, found by loading it in a sandbox.

A stranger's tokenizer can take any time and memory to load, and even an honest one holds the GIL
for seconds.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_serve.adapters import limits
from lora_serve.adapters.peft.tokenizer_overlay import ADDED_TOKENS
from lora_serve.adapters.storage.files import TEMPLATE_FOLDER, parse_json
from lora_serve.errors import AdapterError
from lora_serve.sandbox.process import ForkServer, LimitError
from lora_serve.sandbox.sandbox import Job, Sandbox, SandboxSettings, pack
from lora_serve.sandbox.templates import check_template
from lora_serve.sandbox.tokenizers import MAX_LOAD_SECONDS, MAX_TOKENIZER_MEMORY_BYTES

_TRIAL_TEXT = "The lighthouse keeper counted 1,042 ships between midnight and noon — déjà vu, 港!\n"

_loaders = Sandbox(
    ForkServer("transformers.models.auto.tokenization_auto", __name__),
    SandboxSettings(cpu_seconds=MAX_LOAD_SECONDS, memory_bytes=MAX_TOKENIZER_MEMORY_BYTES),
)


@dataclass(frozen=True, slots=True)
class TokenizerBehaviour:
    """What a tokenizer does, whatever files it came in."""

    signature: str
    """A hash of its vocabulary, rules and templates. It is part of an adapter's digest."""
    eos_token_id: int | None
    min_vocab_size: int
    """The smallest vocabulary that holds the tokens which it puts into prompts or waits for."""
    splits_special_tokens: bool
    """Whether a special token's text is encoded as plain text. The signature omits this."""


def find_behaviour(folder: Path) -> TokenizerBehaviour:
    """Load and try a tokenizer, and compile its templates. This blocks."""
    job: Job[tuple[TokenizerBehaviour, dict[str, str]]] = Job(
        pack(_load, folder), owner=folder, subject="loading its tokenizer", param="model"
    )
    try:
        behaviour, templates = _loaders.submit(job).result()
    except LimitError as error:
        raise AdapterError(f"{error}; save it again with transformers") from None
    for name, template in templates.items():
        try:
            check_template(template)
        except AdapterError as error:
            if name == "default":
                raise
            raise AdapterError(f"{name!r:.80}: {error}") from None
    return behaviour


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# The rest runs in the sandbox.


def _load(folder: Path) -> tuple[TokenizerBehaviour, dict[str, str]]:
    """Load the tokenizer. Return its behaviour, and its chat templates by name."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
        _check_added_tokens(folder, tokenizer)
        templates = _templates(folder, tokenizer)
        behaviour = _describe(tokenizer, templates)
    except (AdapterError, MemoryError):
        raise
    except BaseException as error:  # a panic in tokenizers is not even an `Exception`
        reason = str(error).strip().partition("\n")[0][:200]
        raise AdapterError(
            f"its tokenizer files do not load: {type(error).__name__}: {reason}"
        ) from None
    if isinstance(templates, dict):
        return behaviour, templates
    return behaviour, {"default": templates} if templates else {}


def _check_added_tokens(folder: Path, tokenizer: Any) -> None:
    """Refuse an added token that has another id here than it had in training."""
    path = folder / ADDED_TOKENS
    if not path.exists():
        return
    for token, expected in parse_json(ADDED_TOKENS, path.read_bytes()).items():
        actual = tokenizer.backend_tokenizer.token_to_id(token)
        if actual != expected:
            raise AdapterError(
                f"{ADDED_TOKENS} gives {token!r:.80} the id {expected!r:.20}, "
                f"but the tokenizer {actual}; save the whole tokenizer into the adapter's folder"
            )


def _templates(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """Return the one chat template, or all of them by name, in an order that is stable."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict) and len(templates) > limits.NAMED_TEMPLATES + 1:
        raise AdapterError(
            f"it has more than {limits.NAMED_TEMPLATES} chat templates beside the default"
        )
    if isinstance(templates, dict) and (folder / TEMPLATE_FOLDER).exists():
        return dict(sorted(templates.items()))  # they come in the order of the file system
    return templates


def _describe(tokenizer: Any, templates: str | dict[str, str] | None) -> TokenizerBehaviour:
    """Reduce a tokenizer to what changes a request's tokens, and try it on one line."""
    backend = tokenizer.backend_tokenizer
    # Padding and truncation are left over from training.
    backend.no_padding()
    backend.no_truncation()
    description = json.loads(backend.to_str())
    template = json.dumps(templates, ensure_ascii=False)
    # A special token matters only where it is used.
    special = {
        name: text
        for name, text in tokenizer.special_tokens_map.items()
        if name == "eos_token" or name in template
    }

    backend.decode(backend.encode(_TRIAL_TEXT).ids)
    written = template + "".join(special.values())
    used = [token["id"] for token in description["added_tokens"] if token["content"] in written]
    around_prompts = backend.encode("").ids
    return TokenizerBehaviour(
        signature=hash_json([description, template, special]),
        eos_token_id=tokenizer.eos_token_id,
        min_vocab_size=max(used + around_prompts, default=-1) + 1,
        splits_special_tokens=bool(tokenizer.split_special_tokens),
    )
