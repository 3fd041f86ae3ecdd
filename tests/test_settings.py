"""Flags, settings and their manual. The tests in cluster/ show each flag on a running server."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lora_serve import Completion, SamplingParams
from lora_serve.cli import build_parser, main, server_config
from lora_serve.config import ServerConfig
from tests.tiny import make_model

ROOT = Path(__file__).parents[1]


def test_every_setting_has_a_flag():
    line = """serve m --dtype float16 --kernel-backend portable --max-model-len 9 --max-num-seqs 8
        --max-num-batched-tokens 7 --pool-memory 2GiB --max-loras 6 --served-model-name n
        --adapter-dir d --lora-modules a=x b=y=z --lora-modules c=w --allow-hub o/* p/q
        --state-dir s3://s --keep-versions 0 --replicas 5 --quantization int8
        --tensor-parallel-size 4 --max-queued-requests 3 --api-key secret-1 --admin-key secret-2
        --keys-file k.yaml --log-format json
        --chat-template t.jinja --tool-call-parser hermes --reasoning-parser qwen3
        --ignore-adapter-settings trainer_name run_id --speculative ngram
        --logprobs-mode processed_logprobs"""
    config = server_config(build_parser().parse_args(line.split()))
    assert config.model_fields_set == ServerConfig.model_fields.keys() - {"keyless_admin"}
    assert config.lora_modules == {"a": "x", "b": "y=z", "c": "w"}
    assert (config.pool_memory, config.allow_hub, config.max_loras) == (2**31, ["o/*", "p/q"], 6)
    assert config.admin_key.get_secret_value() == "secret-2" and "secret-" not in repr(config)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--pool-memory lots", "pool_memory"),
        ("--replicas 0", "replicas"),
        ("--keys-file keys.yaml", "needs an admin key"),
        ("--keys-file /no/such/keys.yaml --admin-key k", "keys.yaml': it cannot be read"),
        ("--chat-template /no/such.jinja", "cannot read /no/such.jinja"),
        ("--lora-modules a", "NAME=PATH"),
        ("--lora-modules a=x a=y", "twice"),
        ("--served-model-name a --lora-modules a=x", "base model's name"),
        ("--max-model-len 99999999", "the model's limit"),
        ("--tensor-parallel-size 999", "heads"),
        ("--adapter-dir /no/such/folder", "not a folder"),
        ("--lora-modules a=/no/such/folder", "'a': '/no/such/folder' is not a folder"),
        ("--lora-modules \a=.", "control character"),
        ("--state-dir /dev/null/state", "cannot write to state_dir"),
        ("--state-dir nowhere://state", "cannot open nowhere://state"),
        ("--kernel-backend cpu --pool-memory 900TiB", "this machine has"),
    ],
)
def test_a_bad_flag_is_named_before_ray_starts(model, capsys, flags, reason):
    assert main(["serve", str(model), "--port", "0", *flags.split()]) == 1
    report = capsys.readouterr().err
    assert reason in report and "Starting Ray" not in report


def test_the_command_line_imports_neither_torch_nor_ray():
    script = "import sys, lora_serve.cli; sys.exit(len({'torch', 'ray'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_manual_gives_every_setting_and_its_default():
    rows = dict(
        re.findall(r"^\| `(\w+)` \| (.+?) \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    )
    for name, field in ServerConfig.model_fields.items():
        assert name in rows
        if isinstance(field.default, int | str):
            assert rows[name] == f"`{str(field.default).lower()}`"


def test_the_manual_gives_every_public_field():
    text = (ROOT / "docs/python.md").read_text()
    fields = [*dataclasses.fields(SamplingParams), *dataclasses.fields(Completion)]
    assert [field.name for field in fields if f"`{field.name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
