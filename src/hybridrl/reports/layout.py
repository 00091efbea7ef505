"""The HTML document and its layout blocks."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hybridrl.reports.markup import Html, render_tag

_PREAMBLE = (
    '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="hybridrl">'
)
SIGNATURE = _PREAMBLE.encode()  # The first bytes of every report.


def render_document(title: str, subtitle: str, *blocks: Any) -> str:
    """Render a page whose Content Security Policy allows its inline style sheet and nothing else."""
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    header = render_tag("header", render_tag("h1", title), render_tag("p", subtitle))
    parts = [
        _PREAMBLE,
        render_tag("meta", http_equiv="Content-Security-Policy", content=policy),
        render_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        render_tag("title", f"{title} · hybridrl"),
        render_tag("style", Html(style)),
        render_tag("body", render_tag("main", header, blocks)),
        "</html>\n",
    ]
    return "\n".join(parts)


def render_banner(headline: str, sentence: str, *blocks: Any, color: str = "grey") -> Html:
    lead = render_tag("p", sentence, class_="lead")
    return render_tag("section", render_tag("h2", headline), lead, blocks, class_=f"banner {color}")


def render_section(heading: str, *blocks: Any) -> Html:
    return render_tag("section", render_tag("h2", heading), blocks)


def render_columns(*blocks: Html | None, narrow: bool = False) -> Html | None:
    """Lay out `blocks` side by side if the viewport is wide enough."""
    return (
        render_tag("div", blocks, class_="columns narrow" if narrow else "columns") if any(blocks) else None
    )


def render_note(text: Any) -> Html:
    return render_tag("p", text, class_="note")


def render_list(items: Sequence[Any]) -> Html | None:
    return render_tag("ul", [render_tag("li", item) for item in items], class_="bullets") if items else None


def render_definitions(values: Mapping[str, Any], large: bool = False) -> Html | None:
    """Render labelled values as a two-column list, or if `large` as a row of headline numbers."""
    pairs = [
        render_tag("div", render_tag("dt", name), render_tag("dd", value)) for name, value in values.items()
    ]
    return render_tag("dl", pairs, class_="figures" if large else "facts") if pairs else None


def render_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> Html:
    """Render a horizontally scrollable table. All columns but the first are right-aligned."""
    head = render_tag("thead", render_tag("tr", [render_tag("th", text, scope="col") for text in headings]))
    body = render_tag("tbody", [render_tag("tr", [render_tag("td", cell) for cell in row]) for row in rows])
    return render_tag("div", render_tag("table", head, body), class_="scroll", tabindex=0)


def render_collapsible(heading: str, *blocks: Any) -> Html:
    return render_tag("details", render_tag("summary", heading), blocks)
