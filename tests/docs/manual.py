"""Parse the Markdown pages of the manual."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def read_text(page):
    return page.read_text(encoding="utf-8")


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(read_text(page))


def get_snippets(page):
    """Return (language, line number, code) for each fenced block."""
    return [
        (token.info, token.map[0] + 1, token.content)
        for token in _parse_tokens(page)
        if token.type == "fence"
    ]


def get_links(page):
    """Return (file, anchor) for each link or image that points into the project."""
    inline = [child for token in _parse_tokens(page) for child in token.children or ()]
    targets = [child.attrGet("href") or child.attrGet("src") for child in inline if child.tag in ("a", "img")]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    tokens = _parse_tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
