"""Command lines that were written for `vllm serve`."""

import json
import os
import shlex
from pathlib import Path

import pytest

from lora_serve.cli import build_parser, main, parse_arguments, server_config
from lora_serve.cluster.launch import launcher
from lora_serve.commands.vllm_flags import RULES
from lora_serve.config import ServerConfig


def config_of(line):
    return server_config(parse_arguments(["serve", *shlex.split(line)]))


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m --enable-lora --max-lora-rank 64 --max-cpu-loras=8 --seed -1 -O3 -O 2 -pp 1", {}),
        ("--trust-remote-code m --gpu-memory-utilization 0.9 --max-model-len -1", {}),
        ("--model m -tp 2 --data-parallel-size 3", {"tensor_parallel_size": 2, "replicas": 3}),
        ("--model=m --max_num_seqs=4 --dtype half", {"max_num_seqs": 4, "dtype": "float16"}),
        ("m --max-model-len 8k", {"max_model_len": 8000}),
        ("m --max-model-len 8K", {"max_model_len": 8192}),
        ("m --max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25600}),
        ("m --kv-cache-memory-bytes 3G", {"pool_memory": "4GiB"}),
        ("m -q bitsandbytes --load-format bitsandbytes", {"quantization": "nf4"}),
        ("m --quantization awq_marlin", {}),
        ("m --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 4}'""", {"speculative": "ngram"}),
        (
            """m --lora-modules a=x_y '{"name": "b", "path": "p=q", "base_model_name": "m"}'""",
            {"lora_modules": {"a": "x_y", "b": "p=q"}},
        ),
        ("org/m --revision v1", {"model": "org/m@v1", "served_model_name": "org/m"}),
        (". --revision v1", {"model": "."}),
    ],
)
def test_a_flag_is_mapped_or_changes_nothing(line, settings):
    assert config_of(line) == ServerConfig(**{"model": "m"} | settings)


@pytest.mark.parametrize(
    "line",
    [
        "--served-model-name n m",
        "--port 1 m --api-key k",
        "--allow-hub 'a/*' --dtype float16 m",
        "--lora-modules=-a=b m --api-key=-O3 --max-model 9 --quant int8",
        "--max-model-len 9 -- m",
        "m --served-model-name '--not a_flag' --lora-modules '{a}=b' 1=2",
    ],
)
def test_a_line_in_our_own_flags_keeps_its_meaning(line):
    untranslated = build_parser().parse_args(["serve", *shlex.split(line)])
    assert config_of(line) == server_config(untranslated)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--gpu-memory-utilization 0.4", "--pool-memory"),
        ("--served-model-name a b", "adapters route"),
        ("--api-key secret-1 secret-2", "--keys-file"),
        ("--hf-token secret-1", "HF_TOKEN"),
        ("-pp 2", "--tensor-parallel-size"),
        ("-q fp8", "int8"),
        ("""--speculative-config '{"model": "draft"}'""", "--speculative ngram"),
        ("--speculative-config [", "--speculative ngram"),
        ("--kv-cache-memory-bytes lots", "--pool-memory"),
        ("--task embed", "/classify"),
        ("--max-lora-rank", "expected a value"),
        ("--enable-dbo", "unrecognized"),
    ],
)
def test_a_flag_without_an_equivalent_is_refused_with_what_to_use(capsys, flags, advice):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "m", "--enable-lora", *shlex.split(flags)])
    report, _ = capsys.readouterr().err.splitlines()
    assert flags.split()[0] in report and advice in report and "secret" not in report


def test_all_refusals_come_at_once(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "m", "--ssl-keyfile", "k", "--kv-cache-dtype", "fp8"])
    assert len(capsys.readouterr().err.splitlines()) == 3


@pytest.fixture
def without_a_server(monkeypatch):
    monkeypatch.setattr(launcher, "serve_forever", lambda *_: None)
    monkeypatch.setattr("os.environ", {})  # The log sets Ray's variables.


def test_a_key_for_vllm_does_not_leave_the_server_open_in_silence(capsys, without_a_server):
    os.environ["VLLM_API_KEY"] = "secret"
    assert main(["serve", "m", "--api-key", "k"]) == main(["serve", "m"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert "set LORA_SERVE_API_KEY" in warning


def test_one_line_of_the_log_lists_the_flags_that_change_nothing(capsys, without_a_server):
    assert main(["serve", "m", "-tp", "1"]) == 0
    assert capsys.readouterr().err == ""

    flags = "--enable-lora --max-lora-rank 8 --enable-prefix-caching -tp 1 --log-format json"
    assert main(["serve", "m", *flags.split()]) == 0
    assert json.loads(capsys.readouterr().err)["message"] == (
        "These flags of vLLM change nothing here: --enable-lora, --enable-prefix-caching "
        "(always on); --max-lora-rank (adapters need no sizes)"
    )


def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        """\
model: from-file
tensor-parallel-size: 4
max_model_len: 2K
enable-lora: true
enforce-eager: false
lora-modules: [a=x, {name: b, path: y}]
speculative-config: {method: ngram}
""",
        encoding="utf-8-sig",
    )
    common = {"max_model_len": 2048, "speculative": "ngram"}
    assert config_of(f"--config {path}") == ServerConfig(
        model="from-file", tensor_parallel_size=4, lora_modules={"a": "x", "b": "y"}, **common
    )
    assert config_of(f"m -tp 2 --config={path} --lora-modules c=z") == ServerConfig(
        model="m", tensor_parallel_size=2, lora_modules={"c": "z"}, **common
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [(None, "cannot read"), ("api-key: 'secret", "not valid YAML"), ("- a", "must be a mapping")],
)
def test_a_broken_config_file_is_named(tmp_path, capsys, text, reason):
    path = tmp_path / "vllm.yaml"
    if text:
        path.write_text(text)
    assert main(["serve", "m", "--config", str(path)]) == 1
    report = capsys.readouterr().err
    assert reason in report and str(path) in report and "secret" not in report


def test_the_manual_gives_every_flag():
    text = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    assert [flag for flag in RULES if f"`{flag}`" not in text] == []
