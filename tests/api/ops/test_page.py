"""The status page in a real browser."""

import os
import re
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver

from lora_serve.adapters.versions import AdapterVersion, Binding, Target
from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
NONE = "\N{EN DASH}"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
    ]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += [
        "--host-resolver-rules=MAP rebound.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    ]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def texts(browser, selector):
    script = """return [...document.querySelectorAll(arguments[0])]
        .map(element => element.innerText.replace(/\\s+/g, ' '))"""
    return browser.execute_script(script, selector)


def count_refusals(server):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if 'status="401"' in line)


def enter_key(browser, key):
    field = browser.find_element("id", "key")
    field.clear()
    field.send_keys(f"{key}\n")


def test_placement_traffic_and_comparison_behind_keys(browser, tokenizer):
    service = ScriptedService(tokenizer)
    service.adapters[MARKUP] = adapter(MARKUP)
    service.say(MARKUP)
    with serving(service, tokenizer, api_key="api", admin_key="admin") as server:
        browser.get(server.url)
        wait_until(lambda: texts(browser, "#problem") == ["This server needs a key."])
        enter_key(browser, "api")
        wait_until(lambda: len(texts(browser, "#models tr")) == 4)
        service.adapters["late"] = adapter("late")  # which takes another poll to show
        wait_until(lambda: len(texts(browser, "#models tr")) == 5)
        assert count_refusals(server) == 3 + 2  # once for each route and each key

        del service.adapters["late"]
        enter_key(browser, "admin")
        wait_until(lambda: texts(browser, "#replicas article"))
        digests = {name: info.digest[:12] for name, info in service.adapters.items()}
        assert [row.replace(NONE, "-").strip() for row in texts(browser, "#models tr")] == [
            "base base 0 0 - -",
            f"{MARKUP} ready {digests[MARKUP]} resident - 0 0 - -",
            f"org/clerk ready {digests['org/clerk']} resident - 0 0 - -",
            f"poet ready {digests['poet']} operator pin operator pin 0 0 - -",
        ]
        assert "2 MiB adapters and 2 MiB KV of 10 MiB" in texts(browser, "#replicas article")[0]

        browser.find_elements("css selector", "#models input")[2].click()
        browser.find_element("id", "send").click()
        wait_until(lambda: texts(browser, ".answer") == [MARKUP] * 3)
        assert texts(browser, "#answers h3") == ["base", MARKUP, "poet"]
        wait_until(lambda: re.search(r"pin 1 \d+ [\d.]+ / [\d.]+ m?s", texts(browser, "tr")[-1]))
        assert not browser.find_elements("tag name", "img")
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map(r => r.name)"
        )
        assert all(url.startswith(server.url) for url in fetched)
    wait_until(lambda: texts(browser, "#problem") == ["The server does not answer."])


class VersionedService(ScriptedService):
    """Has a canary, a refused and a stale name, and pins that no operator asked for."""

    def bindings(self):
        old, new = adapter("old"), self.adapters["poet"]
        targets = (Target("poet", old, 3), Target("poet", None, 1))
        return {
            "poet": Binding(new, (AdapterVersion(new, 2000), AdapterVersion(old, 1000)), targets),
            "refused" + "-" * 200: Binding(problem=MARKUP),
            "stale": Binding(old, problem="adapter_config.json is empty"),
        }

    async def status(self):
        return replace(await super().status(), operator_pins=frozenset())


def test_states_versions_and_splits_at_a_phones_width(browser, tokenizer):
    old, new = adapter("old").digest[:12], adapter("poet").digest[:12]
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": True}
    with serving(VersionedService(tokenizer), tokenizer) as server:
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        browser.get(server.url)
        assert wait_until(lambda: texts(browser, ".reason")) == [
            MARKUP,
            "adapter_config.json is empty",
        ]
        assert texts(browser, "tbody th .badge") == ["base", "ready", "refused", "stale"]
        assert texts(browser, "td .badge") == ["demand pin"] * 2
        assert texts(browser, ".targets li") == [f"75% {old}", f"25% {new}"]

        browser.find_element("tag name", "summary").click()
        assert texts(browser, "details code") == [new, old]
        browser.find_elements("css selector", "details input")[1].click()
        browser.find_element("id", "send").click()
        assert texts(browser, "#answers h3") == ["base", "poet", f"poet@{old}", "stale"]
        wait_until(lambda: texts(browser, "#answers .quiet")[2].endswith(old))

        widths = "return [document.documentElement, models.parentNode].map(e => e.scrollWidth)"
        assert max(browser.execute_script(widths)) == phone["width"]
        assert not browser.find_elements("tag name", "img")
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_another_site_cannot_unload_from_a_keyless_server(browser, scripted):
    unload = """return fetch(arguments[0] + '/v1/unload_lora_adapter',
        {method: 'POST', mode: 'no-cors', body: '{"lora_name": "poet"}'}).then(() => true)"""
    rebound = scripted.url.replace("127.0.0.1", "rebound.example")
    browser.get(f"{rebound}/health")
    for target in (scripted.url, rebound):
        assert browser.execute_script(unload, target)
        assert "poet" in scripted.service.adapters
    browser.get(f"{scripted.url}/health")
    browser.execute_script(unload, scripted.url)
    assert "poet" not in scripted.service.adapters
