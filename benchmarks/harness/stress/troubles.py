"""Damaged files, endless templates and oversized requests, each with the reply that it must get."""

import json
import os
import shutil
import time
import urllib.error
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..cache import cached
from ..contenders.servers import LoraServe
from ..inputs import MODEL, PROJECTIONS, write_lora

_TEMPLATES = {
    "endless": "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "swelling": "{{ messages[0].content * 1000000000 }}",
    "uncompilable": "{{ 9**999999999 }}",
}
_WEIGHTS = "adapter_model.safetensors"
_RESCAN_SECONDS = 6


class WrongReplyError(Exception):
    """The server met a trouble with another reply than it should."""


def write_troubled_adapters(adapter_dir: Path) -> None:
    """Write the adapters that `Troubles` works with."""
    for name in ("fragile", "rotting", *_TEMPLATES):
        write_lora(adapter_dir / name, 8, PROJECTIONS)
    for name, template in _TEMPLATES.items():
        (adapter_dir / name / "chat_template.jinja").write_text(template)
    huge = cached("adapters/huge", lambda folder: write_lora(folder / "huge", 448, PROJECTIONS))
    shutil.copytree(huge / "huge", adapter_dir / "huge")


class Troubles:
    """Makes trouble for a server whose pool is at most 256 MiB. Each method blocks."""

    def __init__(self, server: LoraServe, adapter_dir: Path, state_dir: Path) -> None:
        self._server = server
        self._adapter_dir = adapter_dir
        self._state_dir = state_dir
        self._answers = {name: self._answer(name) for name in (MODEL, "fragile", "rotting")}

    def in_turn(self) -> Iterator[Callable[[], None]]:
        """Yield each kind of trouble, round and round."""
        while True:
            yield from (
                self.damaged_copy,
                self.endless_templates,
                self.oversized_requests,
                self.cut_folder,
                self.oversized_adapter,
            )

    def damaged_copy(self) -> None:
        """Flip a bit in a stored copy that no replica holds. The server must repair it."""
        self._server.unload("fragile")
        time.sleep(2)  # for the replicas to let it go
        body = {"lora_name": "fragile", "lora_path": "fragile"}
        digest = json.loads(self._server.fetch("/v1/load_lora_adapter", body))["digest"]
        copy = self._state_dir / "adapters" / f"{digest}.safetensors"
        data = bytearray(copy.read_bytes())
        data[-1] ^= 0x10
        copy.write_bytes(data)
        self._expect_same_answer("fragile")

    def cut_folder(self) -> None:
        """Cut a folder's weights short. Its last good version must stay."""
        path = self._adapter_dir / "rotting" / _WEIGHTS
        whole = path.read_bytes()
        os.truncate(path, 1000)
        try:
            time.sleep(_RESCAN_SECONDS)
            self._expect_same_answer("rotting")
        finally:
            path.write_bytes(whole)

    def endless_templates(self) -> None:
        for name in _TEMPLATES:
            self._expect_status(400, "/v1/chat/completions", _chat(name))
        self._expect_same_answer(MODEL)

    def oversized_requests(self) -> None:
        route = "/v1/completions"
        request = {"model": MODEL, "prompt": "Pick one:", "max_tokens": 1}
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
        self._expect_status(400, "/v1/load_lora_adapter", body)
        self._expect_same_answer("rotting")

    def _answer(self, model: str) -> Any:
        reply = json.loads(self._server.fetch("/v1/chat/completions", _chat(model), timeout=180))
        return reply["choices"][0]["logprobs"]

    def _expect_same_answer(self, model: str) -> None:
        if self._answer(model) != self._answers[model]:
            raise WrongReplyError(f"{model} gave another answer")

    def _expect_status(self, expected: int, route: str, body: dict[str, Any]) -> None:
        try:
            self._server.fetch(route, body, timeout=180)
            status = 200
        except urllib.error.HTTPError as refusal:
            if refusal.code >= 500:
                raise
            status = refusal.code
        if status != expected:
            raise WrongReplyError(f"{route} answered {status}, not {expected}")


def _chat(model: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    return {
        "model": model,
        "messages": messages,
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": True,
    }
