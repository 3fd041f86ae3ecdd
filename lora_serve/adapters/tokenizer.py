"""An adapter's own tokenizer, chat template and end tokens.

Trainers save the tokenizer beside every adapter, in bytes that differ from the base's even when nothing
changed. So both are loaded, and compared by what they do.
"""

import hashlib
import io
import json
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lora_serve.adapters.files import MODEL_CONFIG, TOKENIZER_FILES, VOCABULARY_FILES, parse_json
from lora_serve.errors import AdapterError

Texts = Mapping[str, bytes]
"""Files by name."""

_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_ADDED, _SPECIAL = "added_tokens.json", "special_tokens_map.json"
# Settings that would make transformers import code, or read a file outside the folder.
_POINTERS = ("auto_map", "init_inputs", "vocab", "merges", "name_or_path", "custom_tokenizer")
_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class Behaviour:
    signature: str
    end_token: int | None
    needs: int
    """The smallest vocabulary that holds the tokens which it puts into prompts or waits for."""


@dataclass(frozen=True, slots=True)
class OwnTokenizer:
    behaviour: Behaviour
    end_token: int | None
    """None if it is the base tokenizer's."""
    archive: bytes
    """A zip of a whole tokenizer folder."""


_behaviours: dict[bytes, Behaviour] = {}
_lock = threading.Lock()


def own_tokenizer(own: Texts, base_folder: Path) -> OwnTokenizer | None:
    """None if the adapter's tokenizer files change nothing."""
    if not own:
        return None
    base = _base_files(base_folder)
    if own.items() <= base.items():
        return None
    archive = _zip(_overlay(own, base))
    behaviour, base_behaviour = _behaviour(archive), _base_behaviour(base_folder)
    if behaviour.signature == base_behaviour.signature:
        return None
    end_token = None if behaviour.end_token == base_behaviour.end_token else behaviour.end_token
    return OwnTokenizer(behaviour, end_token, archive)


def unzip(archive: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder, {*TOKENIZER_FILES, MODEL_CONFIG}.intersection(files.namelist()))


@lru_cache(maxsize=4)
def _base_files(folder: Path) -> Texts:
    paths = [folder / name for name in (*TOKENIZER_FILES, MODEL_CONFIG)]
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


@lru_cache(maxsize=4)
def _base_behaviour(folder: Path) -> Behaviour:
    return _behaviour(_zip(_overlay({}, _base_files(folder))))


def _overlay(own: Texts, base: Texts) -> dict[str, bytes]:
    """Drop each base file that transformers would prefer to one of the adapter's."""
    files = dict(base)
    config = parse_json(_CONFIG, base.get(_CONFIG, b"{}"))
    own_config = parse_json(_CONFIG, own.get(_CONFIG, b"{}"))
    if any(name in own and own[name] != base.get(name) for name in VOCABULARY_FILES):
        files = {name: data for name, data in files.items() if name not in (*VOCABULARY_FILES, _ADDED)}
    if own.keys() & {"tokenizer.json", _ADDED, _SPECIAL}:
        config.pop("added_tokens_decoder", None)
    if "eos_token" in own_config:
        files.pop(_SPECIAL, None)
    if own_config.get("chat_template"):
        files.pop(_TEMPLATE, None)
    else:
        own_config.pop("chat_template", None)
    files |= own
    files[_CONFIG] = _without_pointers(config | own_config)
    for name in files.keys() & {_SPECIAL, MODEL_CONFIG}:
        files[name] = _without_pointers(parse_json(name, files[name]))
    if _TEMPLATE in own and not own[_TEMPLATE].strip():
        raise AdapterError(f"{_TEMPLATE} is empty")
    return {name: data.removeprefix(b"\xef\xbb\xbf") for name, data in files.items()}


def _without_pointers(settings: dict[str, Any]) -> bytes:
    safe = {k: v for k, v in settings.items() if k not in _POINTERS and not k.endswith(("_file", "_files"))}
    return json.dumps(safe, sort_keys=True).encode()


def _zip(files: Texts) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])  # undated, so equal files give equal bytes
    return buffer.getvalue()


def _behaviour(archive: bytes) -> Behaviour:
    """Remembered, because loading takes about a second and one trainer's adapters share their files."""
    key = hashlib.sha256(archive).digest()
    with _lock:  # transformers' lazy imports are not safe across threads either
        if key not in _behaviours:
            if len(_behaviours) >= _REMEMBERED:
                del _behaviours[next(iter(_behaviours))]
            with tempfile.TemporaryDirectory() as folder:
                unzip(archive, Path(folder))
                _behaviours[key] = _load(Path(folder))
        return _behaviours[key]


def _load(folder: Path) -> Behaviour:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:  # tokenizers raises plain Exception
        reason = str(error).strip().partition("\n")[0][:200]
        raise AdapterError(f"its tokenizer files do not load: {type(error).__name__}: {reason}") from error
    if (folder / _ADDED).exists():
        for token, expected in parse_json(_ADDED, (folder / _ADDED).read_bytes()).items():
            if (actual := tokenizer.backend_tokenizer.token_to_id(token)) != expected:
                raise AdapterError(f"{_ADDED} gives {token!r} the id {expected}, but the tokenizer {actual}")
    _check_template(tokenizer)
    # Padding and truncation are left over from training, and a special token matters only where it is used.
    backend |= {"padding": None, "truncation": None}
    template = json.dumps(tokenizer.chat_template, ensure_ascii=False)
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if k == "eos_token" or k in template}
    used = [t["id"] for t in backend["added_tokens"] if t["content"] in template + "".join(special.values())]
    signature = hashlib.sha256(json.dumps([backend, template, special], sort_keys=True).encode()).hexdigest()
    return Behaviour(signature, tokenizer.eos_token_id, max(used, default=-1) + 1)


def _check_template(tokenizer: Any) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    templates = tokenizer.chat_template or {}
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        try:
            render_jinja_template([], chat_template=template)  # compiles it, and has nothing to render
        except TemplateSyntaxError as error:
            raise AdapterError(f"its chat template is broken at line {error.lineno}: {error}") from None
        except (TypeError, RecursionError, SyntaxError) as error:
            raise AdapterError("its chat template cannot be compiled") from error
