import argparse
import asyncio
import json
import subprocess
import sys

import pytest

from lora_serve.commands.bench import command
from lora_serve.commands.bench.client import TIMED_OUT, Client
from lora_serve.commands.bench.workloads import Call
from lora_serve.errors import ConfigError, UnavailableError


def bench(mock, *flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    small = ["--url", mock.url, "--requests", "8", "--output-tokens", "6", "--rate", "500"]
    return command.run(parser.parse_args([*small, *map(str, flags)]))


def send(mock, calls, timeout=30):
    async def run():
        async with Client(mock.url, timeout=timeout) as client:
            return await client.run(calls)

    return asyncio.run(run())


def test_every_workload_is_reported_as_a_table_json_and_a_plot(mock, tmp_path, capsys):
    assert bench(mock, "--json", tmp_path / "r.json", "--plot", tmp_path / "r.png") == 0
    results = json.loads((tmp_path / "r.json").read_text())["workloads"]
    assert [
        line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]
    ] == command.WORKLOADS
    assert [results[name]["adapters"] for name in ("distinct", "uniform", "identical")] == [8, 3, 1]
    timed = [body for body in mock.bodies if len(body["prompt"]) > 1]
    assert sum(run["output_tokens"] for run in results.values()) == sum(
        b["max_tokens"] for b in timed
    )
    assert len({tuple(body["prompt"]) for body in timed}) == 40
    assert "base" not in {body["model"] for body in mock.bodies}
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_concurrency_is_reached_and_not_passed(mock):
    bench(mock, "--workloads", "distinct", "--concurrency", 3, "--output-tokens", 40, "--cold")
    assert (mock.most_in_flight, len(mock.bodies)) == (3, 8)


def test_the_key_and_extra_fields_reach_the_server_and_not_the_results(mock, tmp_path):
    flags = ["--api-key", "hush", "--extra-body", '{"top_k": 1}', "--json", tmp_path / "r.json"]
    bench(mock, "--url", mock.url + "/v1/", "--workloads", "identical", *flags)
    assert (mock.keys, {body["top_k"] for body in mock.bodies}) == ({"Bearer hush"}, {1})
    assert "hush" not in (tmp_path / "r.json").read_text()


def test_a_server_without_adapters_is_measured_on_its_models(mock):
    mock.models = [{"id": "plain"}]
    assert bench(mock, "--workloads", "skewed") == 0
    assert {body["model"] for body in mock.bodies} == {"plain"}


def test_failures_and_short_replies_are_reported(mock, capsys):
    assert bench(mock, "--workloads", "distinct", "--models", "a0", "missing", "short", "cut") == 1
    output = capsys.readouterr()
    assert output.out.splitlines()[-1].split()[:3] == ["distinct", "8", "4"]
    assert "no such model" in output.err
    assert "2 replies ended early" in output.err


def test_a_run_in_which_everything_fails_still_reports(mock, tmp_path):
    assert (
        bench(mock, "--workloads", "identical", "--models", "missing", "--plot", tmp_path / "r.svg")
        == 1
    )
    assert (tmp_path / "r.svg").exists()


def test_a_stalled_stream_times_out_and_keeps_what_came(mock):
    (reply,) = send(mock, [Call("stall", [1], 6)], timeout=1)
    assert (reply.error, reply.token_ids) == (TIMED_OUT, [0, 1])


def test_a_call_waits_until_it_is_due(mock):
    late, early = send(mock, [Call("a0", [1], 2, at=0.3), Call("a1", [1], 2)])
    assert late.sent - early.sent > 0.1


def test_a_wrong_url_is_named(mock):
    with pytest.raises(UnavailableError, match=r"/nowhere/v1.*404"):
        bench(mock, "--url", mock.url + "/nowhere")


@pytest.mark.parametrize(
    ("flag", "name"), [("--json", "absent/r.json"), ("--json", "."), ("--plot", "r.txt")]
)
def test_an_unwritable_output_is_refused_before_any_request(mock, tmp_path, flag, name):
    with pytest.raises(ConfigError):
        bench(mock, flag, tmp_path / name)
    assert not mock.bodies


@pytest.mark.parametrize("flags", [("--requests", 0), ("--rate", "nan"), ("--extra-body", "[]")])
def test_a_bad_flag_is_named(mock, capsys, flags):
    with pytest.raises(SystemExit):
        bench(mock, *flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err


def test_the_command_imports_nothing_heavy():
    check = (
        "import sys, lora_serve.commands.bench.command\n"
        "print({'torch', 'ray', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
