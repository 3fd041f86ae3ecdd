"""The status page in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver

from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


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


def test_placement_traffic_and_comparison_behind_keys(browser, tokenizer):
    service = ScriptedService(tokenizer)
    service.adapters[MARKUP] = adapter(MARKUP)
    service.say(MARKUP)
    with serving(service, tokenizer, api_key="api", admin_key="admin") as server:
        browser.get(server.url)
        wait_until(lambda: texts(browser, "#problem") == ["This server needs a key."])
        browser.find_element("id", "key").send_keys("admin\n")
        assert wait_until(lambda: texts(browser, "#models tr")) == [
            "base base base 0 0 0",
            f"{MARKUP} resident – 0 0 0",  # noqa: RUF001
            "org/clerk resident – 0 0 0",  # noqa: RUF001
            "poet pinned pinned 0 0 0",
        ]
        assert "2 MiB adapters and 2 MiB KV of 10 MiB" in texts(browser, "#replicas article")[0]

        browser.find_elements("css selector", "#models input")[2].click()
        browser.find_element("id", "send").click()
        wait_until(lambda: texts(browser, ".answer") == [MARKUP] * 3)
        assert texts(browser, "#answers h3") == ["base", MARKUP, "poet"]
        wait_until(lambda: texts(browser, "#models tr")[3].startswith("poet pinned pinned 1 "))
        assert not browser.find_elements("tag name", "img")
        fetched = browser.execute_script(
            "return performance.getEntriesByType('resource').map(r => r.name)"
        )
        assert all(url.startswith(server.url) for url in fetched)
    wait_until(lambda: texts(browser, "#problem") == ["The server does not answer."])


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
