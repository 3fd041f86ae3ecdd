"""Damaged files, endless templates and oversized requests, each with the reply that it must get."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..inputs import write_lora
from ..kuberay.cluster import ADMIN_KEY
from .subject import BASE, KEYS, Subject, standard_set

_TEMPLATES = {
    "endless": "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "swelling": "{{ messages[0].content * 1000000000 }}",
    "uncompilable": "{{ 9**999999999 }}",
}
_RANKS = dict.fromkeys(("fragile", "rotting", *_TEMPLATES), 8) | {"huge": 1024}
_WEIGHTS = "adapter_model.safetensors"
_RESCAN_SECONDS = 6
_CHAT = "/v1/chat/completions"
_LOAD = "/v1/load_lora_adapter"


class WrongReplyError(Exception):
    """The server met a trouble with another reply than it should."""


class Troubles:
    """Makes trouble for the soak's server. Each method blocks."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        _write_adapters(subject.adapter_dir)
        self._answers = {name: self._answer(name) for name in (BASE, "fragile", "rotting")}

    def in_turn(self) -> Iterator[Callable[[], None]]:
        """Yield each kind of trouble, round and round."""
        return itertools.cycle(
            [
                self.damaged_copy,
                self.endless_templates,
                self.oversized_requests,
                self.cut_folder,
                self.oversized_adapter,
                self.broken_keys_file,
            ]
        )

    def damaged_copy(self) -> None:
        """Flip a bit in a stored copy that no replica holds. The server must repair it."""
        body = {"lora_name": "fragile", "lora_path": "fragile", "load_inplace": True}
        self._expect_status(200, _LOAD, body)  # A fault may have cut the last turn short.
        self._expect_status(200, "/v1/unload_lora_adapter", {"lora_name": "fragile"})
        time.sleep(2)  # for the replicas to let it go
        digest = self._subject.post(_LOAD, body).raise_for_status().json()["digest"]
        copy = self._subject.state_dir / "adapters" / f"{digest}.safetensors"
        data = bytearray(copy.read_bytes())
        data[-1] ^= 0x10
        copy.write_bytes(data)
        self._expect_same_answer("fragile")

    def cut_folder(self) -> None:
        """Cut a folder's weights short. Its last good version must stay."""
        path = self._subject.adapter_dir / "rotting" / _WEIGHTS
        whole = path.read_bytes()
        os.truncate(path, 1000)
        try:
            time.sleep(_RESCAN_SECONDS)
            self._expect_same_answer("rotting")
        finally:
            path.write_bytes(whole)

    def broken_keys_file(self) -> None:
        """Break the keys file. Each key must still reach its own tenant's names, and no others."""
        path = self._subject.keys_file
        whole = path.read_text()
        path.write_text(whole[:-10])
        try:
            time.sleep(_RESCAN_SECONDS)
            self._expect_status(200, _CHAT, _chat("acme-0"), KEYS["acme"])
            self._expect_status(404, _CHAT, _chat("acme-0"), KEYS["globex"])
            self._expect_status(401, _CHAT, _chat("acme-0"), "no key")
        finally:
            path.write_text(whole)

    def endless_templates(self) -> None:
        for name in _TEMPLATES:
            self._expect_status(400, _CHAT, _chat(name))
        self._expect_same_answer(BASE)

    def oversized_requests(self) -> None:
        route = "/v1/completions"
        request = {"model": BASE, "prompt": "Pick one:", "max_tokens": 1}
        self._expect_status(400, route, request | {"prompt": "word " * 3_000_000})
        self._expect_status(400, route, request | {"prompt": ["a"] * 1024, "n": 128})
        schema = {"enum": [f"{number:040}" for number in range(20_000)]}
        answer_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        self._expect_status(200, route, request | {"n": 32, "response_format": answer_format})
        biases = dict.fromkeys(map(str, range(49_000)), 1)
        self._expect_status(200, route, request | {"n": 16, "logit_bias": biases, "logprobs": 20})

    def oversized_adapter(self) -> None:
        """Replace an adapter by one that the pool cannot hold. The old one must stay."""
        body = {"lora_name": "rotting", "lora_path": "huge", "load_inplace": True}
        self._expect_status(400, _LOAD, body)
        self._expect_same_answer("rotting")

    def _answer(self, model: str) -> Any:
        reply = self._subject.post(_CHAT, _chat(model)).raise_for_status()
        return reply.json()["choices"][0]["logprobs"]

    def _expect_same_answer(self, model: str) -> None:
        if self._answer(model) != self._answers[model]:
            raise WrongReplyError(f"{model} gave another answer")

    def _expect_status(
        self, expected: int, route: str, body: dict[str, Any], key: str = ADMIN_KEY
    ) -> None:
        reply = self._subject.post(route, body, key)
        if reply.is_server_error:
            reply.raise_for_status()
        if reply.status_code != expected:
            raise WrongReplyError(f"{route} answered {reply.status_code}: {reply.text:.300}")


def _write_adapters(adapter_dir: Path) -> None:
    adapters = standard_set()
    for name, rank in _RANKS.items():
        write_lora(adapter_dir / name, rank, adapters.targets, adapters.model)
    for name, template in _TEMPLATES.items():
        (adapter_dir / name / "chat_template.jinja").write_text(template)


def _chat(model: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    return {
        "model": model,
        "messages": messages,
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": True,
    }
