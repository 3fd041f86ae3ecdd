"""`lora-serve adapters push`, `versions`, `route`, `rollback` and `list`."""

import io
import os
import shutil
import sys

import pytest

from lora_serve.cli import main
from lora_serve.commands.adapters import push
from tests.api.registry_service import ask, run_in
from tests.api.serving import wait_until
from tests.tiny import VARIANTS


@pytest.fixture
def run(server, capsys, monkeypatch):
    monkeypatch.setenv("LORA_SERVE_URL", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(*words):
        status = main(["adapters", *map(str, words)])
        captured = capsys.readouterr()
        assert bool(status) == captured.err.startswith("error: ")
        return (captured.out + captured.err).strip()

    return run


def columns(text, *indices):
    return [[line.split()[index] for index in indices] for line in text.splitlines()]


def test_a_rollback_ends_a_canary_and_then_skips_what_never_served(run, http, sources):
    first = run("push", "acme", sources[0]).removeprefix("pushed ")
    assert "served before" in run("rollback", "acme")
    staged = run("push", "acme", sources[1], "--stage").removeprefix("staged ")
    second = run("push", "acme", sources[2]).removeprefix("pushed ")
    third = run("push", "acme", sources[3], "--stage").removeprefix("staged ")

    canary = run("route", "acme", "acme=90%", third.removeprefix("acme") + "=10%")
    assert canary == f"routed acme to acme 90%, {third} 10%"
    shown = columns(run("versions", "acme"), 0, 2)[1:5]
    assert shown == [[third, "10%"], [second, "90%"], [staged, "-"], [first, "-"]]
    assert run("rollback", "acme") == f"rolled acme back to {second}"
    assert "targets" not in http.get("/v1/models/acme").json()

    assert run("route", "acme", third) == f"routed acme to {third}"
    for version in (second, first):
        assert run("rollback", "acme") == f"rolled acme back to {version}"
        assert ask(http, "acme") == ask(http, version)
    assert run("rollback", "acme").startswith("error: ")

    # The next version replaces the one that was rolled back to, and not the one that had failed.
    run("push", "acme", sources[1])
    assert run("rollback", "acme") == f"rolled acme back to {first}"
    assert run("route", "acme") == "acme has no route"
    assert ask(http, "acme") == ask(http, staged)


def is_routed(http, name):
    return "targets" in http.get(f"/v1/models/{name}").json()


@pytest.mark.parametrize("words", ["folder=90 {}=10", "folder=10 {}=90", "{}", "base"])
def test_a_rollback_returns_to_an_unread_folder_and_follows_it(run, http, sources, words):
    staged = run("push", "folder", sources[1], "--stage").removeprefix("staged ")
    run("route", "folder", *words.format(staged).split())
    version = run("rollback", "folder").removeprefix("rolled folder back to ")
    assert ask(http, "folder") == ask(http, version) != ask(http, staged)
    assert not is_routed(http, "folder")


def test_a_rollback_ends_a_canary_at_the_folders_latest_version(run, server, http, root, sources):
    first = ask(http, "folder")
    staged = run("push", "folder", sources[1], "--stage").removeprefix("staged ")
    run("route", "folder", "folder=90", f"{staged}=10")
    shutil.copytree(sources[2], root / "folder", dirs_exist_ok=True)
    run_in(server, server.service.rescan())
    run("rollback", "folder")
    assert ask(http, "folder") not in (first, ask(http, staged))
    assert not is_routed(http, "folder")
    run("rollback", "folder")
    assert ask(http, "folder") == first


@pytest.mark.parametrize("is_promoted", [False, True])
def test_a_rollback_goes_to_what_served_even_if_that_is_newer(
    run, server, http, sources, is_promoted
):
    experiment = run("push", "c", sources[0], "--stage").removeprefix("staged ")
    hotfix = run("push", "c", sources[1]).removeprefix("pushed ")
    run("route", "c", "c=90", f"{experiment}=10")
    if is_promoted:
        run("route", "c", experiment)
    run_in(server, server.service.restart("second"))
    assert run("rollback", "c") == f"rolled c back to {hotfix}"
    assert not is_routed(http, "c")


def test_a_rollback_does_not_promote_a_version_that_was_pushed_for_a_canary(run, http, sources):
    old = run("push", "b", sources[1]).removeprefix("pushed ")
    run("route", "b", "base=90", "b=10")
    run("route", "b", "base=20", "b=80")
    assert run("rollback", "b") == "rolled b back to base"
    assert ask(http, "b") == "base"

    run("route", "b")
    run("push", "b", sources[2])
    run("route", "b", f"{old}=90", "b=10")
    assert run("rollback", "b") == f"rolled b back to {old}"

    run("push", "c", sources[1])
    for name in ("c", "new"):
        run("route", name, "folder=90", "c=10")
        assert "served before" in run("rollback", name)


def test_a_rollback_of_an_alias_goes_to_its_last_target(run, http, sources):
    own = run("push", "prod", sources[1]).removeprefix("pushed ")
    run("route", "prod", "folder")
    run("route", "prod", "base")
    assert run("rollback", "prod") == "rolled prod back to folder"
    assert run("rollback", "prod") == f"rolled prod back to {own}"
    assert not is_routed(http, "prod")


def test_names_and_weights_as_people_type_them(run, http, sources):
    name = "sweep/lr=0.1/v1.0 #2?"
    run("push", name, sources[1])
    assert run("route", "prod", name) == f"routed prod to {name}"
    assert "100%" in run("versions", name)
    assert run("versions", "prod") == f"no versions\nready: routed to {name}"
    assert "from 0 up" in run("route", "prod", "base=nan")
    assert "'base=half'" in run("route", "prod", "base=half")
    assert "form of a path" in run("push", "..", sources[1])


def test_list_tells_states_and_the_two_kinds_of_pin_apart(run, server, http, root, sources):
    os.truncate(shutil.copytree(sources[0], root / "broken") / "adapter_model.safetensors", 1000)
    run("push", "kept", sources[1])
    run("pin", "kept")
    assert ask(http, "broken") == 400
    run_in(server, server.service.rescan())
    table = run("list")
    assert columns(table, 0, 2, 3, 4) == [
        ["NAME", "PINNED", "PINNED_BY", "STATE"],
        ["broken", "0/2", "-", "refused"],
        ["folder", "0/2", "-", "unread"],
        ["kept", "2/2", "operator", "ready"],
    ]
    assert "cut short" in table


def test_push_sends_what_a_load_would_read_and_no_more(run, http, base, root):
    folder = VARIANTS["larger_vocabulary"](root / "trained", base.source)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ messages[0].content }}")
    for name in ("optimizer.pt", "README.md", "ema (old).safetensors"):
        (folder / name).write_text("not for the server")
    digest = run("load", "loaded", folder).removeprefix("loaded loaded ").strip("()")
    assert run("push", "pushed", folder) == f"pushed pushed@{digest}"


def test_push_says_what_is_wrong_with_a_folder(run, root, sources, tmp_path):
    assert "is not a folder" in run("push", "a", tmp_path / "nowhere")
    assert "its subfolder 'folder' has one" in run("push", "a", root)
    assert "adapters push" in run("load", "a", sources[0])
    (root / "folder/adapter_model.safetensors").unlink()
    assert "no weights" in run("push", "a", root / "folder")


def test_a_save_during_the_upload_starts_it_again(run, server, root, sources, monkeypatch):
    saves = [sources[1]]
    read = push._WatchedFile.read

    def read_while_saving(file, size):
        data = read(file, size)
        if saves and file.name.suffix == ".safetensors":
            shutil.copytree(saves.pop(), root / "folder", dirs_exist_ok=True)
        return data

    monkeypatch.setattr(push._WatchedFile, "read", read_while_saving)
    pushed = run("push", "a", root / "folder")
    assert pushed == run("push", "a", sources[1])
    assert len(server.service.bindings()["a"].versions) == 1
    wait_until(lambda: not server.service.leftovers())


def test_a_terminal_gets_a_progress_bar(run, sources, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert run("push", "a", sources[0]).startswith("pushed a@")
    assert "%|" in terminal.getvalue()
