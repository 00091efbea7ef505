"""The manual's links resolve, and its generated parts match the code."""

import re

import pytest
from docs.manual import PAGES, README, ROOT, get_anchors, get_links, get_page_name, read_text

from docs import reference
from hybridrl.experiments.catalogue import EXPERIMENTS

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=get_page_name)


@parametrize_pages
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in get_links(page)
        if not (file.is_relative_to(ROOT) and file.exists()) or (anchor and anchor not in get_anchors(file))
    ]
    assert not broken


@parametrize_pages
def test_named_source_files_exist(page):
    named = re.findall(r"(?<![\w/.])\w+(?:/\w+)+\.py\b", read_text(page))
    roots = [ROOT, ROOT / "src" / "hybridrl"]
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []


def test_an_index_links_to_every_page():
    indexed = {file for index in (README, ROOT / "docs" / "algorithms.md") for file, _ in get_links(index)}
    assert {page for page in PAGES if page.parent != ROOT} <= indexed


@pytest.mark.slow
@parametrize_pages
def test_generated_content_is_current(page):
    assert read_text(page) == reference.render_page(page), "Run: python tests/docs/reference.py"


@pytest.mark.slow
def test_some_table_explains_every_setting():
    tables = [table for page in PAGES for table in reference.TABLE.finditer(read_text(page))]
    names = " ".join(row.split("|")[1] for table in tables for row in table[3].splitlines())
    settings = {
        key for name, values in reference.get_defaults().items() if name not in EXPERIMENTS for key in values
    }
    assert settings - set(re.findall(r"`(\w+)`", names)) == set()
