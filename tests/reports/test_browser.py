"""The page in a real Chromium, driven through a pipe."""

import itertools
import json
import os
import shutil
import subprocess

import pytest
from reports.page_helpers import BASELINE_SUMMARY, INJECTION, render_page, render_with_text

CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM or os.name != "posix", reason="needs chromium on PATH"),
]

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
FIND_OVERLAPPING_LABELS = """(() => {
  const boxes = [...document.querySelectorAll("text, .x-label, .y-label, .label, .value, .legend li")]
    .map(element => [element.textContent, element.getBoundingClientRect()]);
  const overlap = (a, b) => Math.min(a.right, b.right) > Math.max(a.left, b.left)
    && Math.min(a.bottom, b.bottom) > Math.max(a.top, b.top);
  return boxes.filter(([, box], at) => box.left < 0 || box.right > innerWidth
    || boxes.slice(0, at).some(([, other]) => overlap(box, other))).map(([text]) => text);
})()"""


class BrowserTab:
    def __init__(self, process, directory):
        self._process, self._directory, self._ids = process, directory, itertools.count(1)
        self._session, self.events, self._buffer = {}, [], b""
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != message["id"]:
            pass
        return reply["result"]

    def open(self, html, width=1100, scheme="light"):
        file = self._directory / f"{next(self._ids)}.html"
        file.write_text(html, encoding="utf-8")
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while self.evaluate("document.readyState + location.href") != f"complete{file.as_uri()}":
            pass
        self.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def _receive(self):
        while b"\0" not in self._buffer:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        content, _, self._buffer = self._buffer.partition(b"\0")
        message = json.loads(content)
        self.events.append(message.get("method"))
        return message


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser")
    flags = [*FLAGS, f"--user-data-dir={directory / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # Chromium reads commands from descriptor 3, answers on 4, and exits when they close.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield BrowserTab(process, directory)
        finally:
            process.terminate()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_both_schemes(tab, scheme):
    def compute_luminance(selector, name):
        color = tab.evaluate(f"getComputedStyle(document.querySelector('{selector}')).{name}")
        channels = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in color[4:-1].split(",")]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2]

    tab.open(render_page(), scheme=scheme)
    card = compute_luminance("section", "backgroundColor")
    assert (card > 0.5) == (scheme == "light")
    for selector, name in [("h2", "color"), (".lead", "color"), (".note", "color"), ("text", "fill")]:
        darker, lighter = sorted([card, compute_luminance(selector, name)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


@pytest.mark.parametrize("width", [320, 390, 760, 1100])
def test_nothing_overflows_or_overlaps(tab, width):
    for html in (render_page(summary=BASELINE_SUMMARY), render_with_text("W" * 200)):
        tab.open(html, width)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate(FIND_OVERLAPPING_LABELS) == []


def test_injected_markup_is_shown_as_text_and_nothing_is_loaded(tab):
    tab.open(render_with_text(INJECTION))
    assert f"<script>.csv\n{INJECTION}" in tab.evaluate("document.body.innerText")
    assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
    assert tab.events.count("Network.requestWillBeSent") == 1
    assert "Log.entryAdded" not in tab.events


def test_the_content_security_policy_blocks_an_unescaped_script(tab):
    html = render_page().replace("<main>", "<main><script>window.ran = true</script>")
    tab.open(html)
    assert tab.evaluate("window.ran") is None
    tab.open(html.replace("Content-Security-Policy", "none"))
    assert tab.evaluate("window.ran")
