"""What a keys file means, however it was saved, and what breaks it."""

import hashlib
import logging
import re
from pathlib import Path

import pytest

from lora_serve.cli import main
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError
from lora_serve.serving.tenants.directory import TenantDirectory
from lora_serve.serving.tenants.keys_file import parse_keys_file
from lora_serve.serving.tenants.overlaps import find_overlaps
from lora_serve.serving.tenants.tenant import ADMIN, Tenant


def sha256(key):
    return hashlib.sha256(key.encode()).hexdigest()


A, B, C = map(sha256, "abc")
FILE = f"""\
tenants:
  - name: acmé
    key_sha256: [{A}, {B}]
    models: ["acme-*", shared]
    can_push: true
    weight: 2
    max_concurrent: 64
    max_stored_bytes: 1GiB
  - name: globex
    key_sha256: {C}
"""
ACME = Tenant("acmé", ("acme-*", "shared"), True, 2.0, 64, 1 << 30)
GLOBEX = Tenant("globex", (), False, 1.0, None, 20 << 30)


def parse(content):
    content = content.encode() if isinstance(content, str) else content
    return parse_keys_file(content, reserved_hashes=[sha256("admin")])


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "  \r\n\r\n"),
        FILE.replace(C, f'" {C.upper()} "'),
        FILE.replace("true", "Yes").replace("1GiB", "1 gib").replace(": 64", ': "064"'),
        FILE + "    max_concurrent:\n    models: ~\n    weight: null\n",
        FILE.replace("    weight: 2\n", "    <<: {weight: 2, max_concurrent: 1}\n"),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "capitals", "spellings", "blanks", "merge"],
)
def test_the_same_tenants_however_the_file_is_written(content):
    assert parse(content) == {A: ACME, B: ACME, C: GLOBEX}


def test_names_patterns_and_hashes_that_look_like_other_types_stay_text():
    digits = "0" * 63 + "7"
    tenants = parse(f"tenants: [{{name: no, key_sha256: {digits}, models: 2026-01-01}}]")
    assert tenants == {digits: Tenant("no", ("2026-01-01",))}


def test_removing_the_last_tenant_revokes_its_key():
    assert parse("tenants:\n#  - name: acme\n") == parse("tenants: []") == {}


def test_the_manuals_example_is_a_keys_file():
    page = (Path(__file__).parents[3] / "docs/tenants.md").read_text()
    example = re.search(r"```yaml\n(.+?)```", page, re.DOTALL)[1]
    assert parse(example)[sha256("test")].matches("acme-support")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "a list under `tenants`"),
        ("tenants: [acme]", "tenants[0]: must be a mapping"),
        (FILE.replace(C, A.upper()), "a hash is used twice, by 'acmé' and 'globex'"),
        (FILE.replace("globex", "acmé"), "two tenants are named 'acmé'"),
        (FILE.replace(C, sha256("admin")), "the admin key"),
        (FILE.replace(C, sha256("")), "an empty key"),
        (FILE.replace(C, "lsk-secret"), "tenants[1].key_sha256[0]: must be the key's SHA-256"),
        (FILE.replace("key_sha256: " + C, "key: lsk-secret"), "tenants[1].key: no such setting"),
        (FILE.replace(C, "[lsk-secret"), "line 11: this is not valid YAML"),
        (FILE.replace("globex", "(admin)"), "tenants[1].name"),
        (FILE.replace("weight: 2", "weight: 0"), "tenants[0].weight"),
        (FILE.replace("weight: 2", "weight: nan"), "tenants[0].weight"),
        (FILE.replace(": 64", ": 0"), "tenants[0].max_concurrent"),
        (FILE.replace("1GiB", "-1"), "tenants[0].max_stored_bytes"),
        (FILE.replace("  - name: globex", "    name: globex"), "line 9: this setting is given"),
        (FILE + "    models: *-globex\n", "quote a pattern that begins with *"),
        (FILE + "    models: [*]\n", "quote a pattern that begins with *"),
        (FILE + "    models: a-*, b-*\n", "tenants[1].models: must be a list"),
        (FILE.replace("name: ", "name:\xa0"), "a no-break space"),
        (FILE.encode("latin-1"), "not UTF-8"),
        (FILE.replace("1GiB", "1,000GB"), "max_stored_bytes: must be one number and its unit"),
        (FILE.replace("1GiB", "1.2.3GB"), "max_stored_bytes: must be one number and its unit"),
        (FILE.replace("1GiB", "!!bool maybe"), "not valid YAML"),
        (FILE.replace("1GiB", "!!timestamp x"), "not valid YAML"),
        ("[" * 1500, "not valid YAML"),
        (FILE + "#" * (1 << 20), "larger than the limit"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_fault_is_named_without_quoting_what_may_be_a_key(content, reason):
    with pytest.raises(ConfigError) as refusal:
        parse(content)
    assert reason in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        ("acme-*", "globex-*", False),
        ("acme*", "acme-labs-*", True),
        ("*-acme", "*-globex", False),
        ("*-acme", "globex-*", True),
        ("acme-*", "acme-1", True),
        ("acme-?", "acme-10", False),
        ("acme", "acme-*", False),
        ("shared", "shared", True),
    ],
)
def test_overlapping_patterns(first, second, overlap):
    tenants = [Tenant("one", (first, "own-*", "own-1*")), Tenant("other", (second,))]
    found = [{a.pattern, b.pattern} for a, b in find_overlaps(tenants)]
    assert ({first, second} in found) == overlap
    assert {"own-*", "own-1*"} not in found


def test_the_last_good_list_stays_and_each_fault_is_logged_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lora_serve")
    path = tmp_path / "keys.yaml"
    path.write_text(FILE)
    tenants = TenantDirectory(ServerConfig(model="m", admin_key="admin\n", keys_file=str(path)))
    assert tenants.find(sha256("admin")) is ADMIN

    for damage in (lambda: path.write_text(FILE.replace(C, A)), path.unlink):
        damage()
        tenants.refresh()
        tenants.refresh()
        assert tenants.find(C) == GLOBEX
    twice, unreadable = caplog.messages
    assert "a hash is used twice" in twice and "No such file" in unreadable

    path.write_text(FILE.replace(f"{A}, ", "") + "    models: [shared]\n")
    tenants.refresh()
    assert (tenants.find(A), tenants.find(B)) == (None, ACME)
    assert "tenants 'acmé' and 'globex' share" in caplog.messages[-1]


def test_a_new_key_comes_with_the_line_for_the_file(capsys):
    assert main(["keys", "new"]) == main(["keys", "new"]) == 0
    key_line, hash_line, other_key_line, _ = capsys.readouterr().out.splitlines()
    key = key_line.removeprefix("key: ")
    assert list(parse(f"tenants:\n- name: new\n  {hash_line}")) == [sha256(key)]
    assert key_line != other_key_line
