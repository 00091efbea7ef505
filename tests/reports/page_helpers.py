"""Sample run records, and a parser for the rendered page."""

from html.parser import HTMLParser

from hybridrl.reports.run_page import render_run

INJECTION = "</title></style></svg><script>alert(1)</script>\"'><img src=x onerror=alert(1)>&lt;"

METADATA = {
    "format_version": 1,
    "env": "Acrobot-v1",
    "env_id": "Acrobot-v1",
    "env_args": {},
    "settings": {"algo": "deep-hyq", "seed": 3, "hidden": [64, 64], "target_return": -100},
    "versions": {"jax": "0.10.2"},
    "data": {"sources": ["<script>.csv"], "transitions": 50_000, "fingerprint": "0f" * 32},
}
METRICS = [
    {
        "online_steps": 250 * index,
        "evaluation_steps": 900 * (index + 1),
        "updates": 1000 + 250 * index,
        "seconds": 0.5 + index / 10,
        "episodes": 3,
        "return_mean": -400 + 60 * index,
        "return_ci": [-450 + 60 * index, -350 + 60 * index],
        "bellman_error_offline": 10.0**-index,
        "bellman_error_online": 3 * 10.0**-index,
        "predicted_return": -50 - index,
        "realised_return": -95 + 7 * index,
        "entropy": 1 / (index + 1),
    }
    for index in range(6)
]
SUMMARY = {
    "format_version": 1,
    "online_steps": 1250,
    "evaluation_steps": 14_000,
    "test_steps": 8600,
    "policy_online_steps": 1250,
    "seconds": 2.0,
    "seconds_by_phase": {
        "starting": 0.5,
        "collecting": 0.1,
        "learning": 1.0,
        "verifying": 0.39,
        "saving": 0.01,
    },
    "target_return": -100,
    "reached_target": True,
    "return_mean": -85.0,
    "return_std": 20.0,
    "return_ci": [-88.968, -81.032],
    "episodes": 100,
    "episodes_cut": 0,
    "log_return_mean": -300.0,
    "log_return_std": 120.0,
    "log_return_best": -71.0,
    "log_episodes": 200,
    "coverage": {"ratio": 3.2, "covered_share": 0.87},
    "problems": [],
}
BASELINE_SUMMARY = SUMMARY | {
    "total_steps": 15_250,
    "return_floor": -500.0,
    "undetected_failure_rate": 0.0295,
    "success_rate": 0.95,
    "success_ci": [0.887, 0.984],
    "cost_mean": 0.5,
    "cost_ci": [0.25, 0.75],
    "violation_rate": 0.004,
    "violation_ci": [0.002, 0.006],
    "baseline": "plant:Controller",
    "baseline_return_mean": -80.0,
    "baseline_return_ci": [-84.0, -77.0],
    "baseline_success_rate": 0.9,
    "baseline_success_ci": [0.824, 0.951],
    "baseline_cost_mean": 3.0,
    "baseline_cost_ci": [2.0, 4.0],
    "baseline_violation_rate": 0.025,
    "baseline_violation_ci": [0.02, 0.03],
    "difference_mean": -5.0,
    "difference_ci": [-6.0, -4.5],
}


def render_page(metadata=METADATA, metrics=METRICS, summary=SUMMARY, name="runs/acrobot", stop_record=None):
    return render_run(metadata, metrics, summary, name, stop_record)


def render_with_text(text):
    """Render a page with `text` in every field that a user controls."""
    data = {"sources": ["<script>.csv", text], "transitions": 1, "fingerprint": text}
    named = {"env_args": {text: text}, "settings": {"algo": text, "seed": text, text: [text]}}
    metadata = METADATA | named | {"env": text, "versions": {text: text}, "data": data}
    metrics = [row | {text: row["updates"]} for row in METRICS]
    summary = SUMMARY | {"problems": [text], "seconds_by_phase": {text: 1}}
    return render_page(metadata, metrics, summary, text, {"reason": text, "online_steps": 5})


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self._open = [], [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        if name != "meta":
            self._open.append(name)

    def handle_endtag(self, name):
        assert self._open.pop() == name

    def handle_data(self, text):
        if self._open:
            self.texts.append((self._open[-1], text))

    @property
    def text(self):
        return "\n".join(text for name, text in self.texts if name != "style")

    def get_texts(self, element):
        return [text for name, text in self.texts if name == element]

    def find_elements(self, element, style=None):
        found = [attributes for name, attributes in self.elements if name == element]
        return [element for element in found if style is None or style in element.get("class", "").split()]
