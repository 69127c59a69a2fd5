"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
MARKDOWN = MarkdownIt().enable("table")


def anchors(page):
    """As GitHub makes them: a heading's words in lower case, and a number after one that repeats."""
    tokens, seen = MARKDOWN.parse(page.read_text()), Counter()
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links(page):
    for token in MARKDOWN.parse(page.read_text()):
        for child in token.children or ():
            link = child.attrGet("href") or child.attrGet("src")
            if link and not re.match(r"\w+:", link):
                yield link


def broken_links(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_links_resolve():
    assert [(str(page.relative_to(ROOT)), link) for page in PAGES for link in broken_links(page)] == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `k` best\n\n[1](#the-k-best) [2](a.md#best) [3](b.md) ![4](c.svg) `[5](d.md)`\n")
    assert list(broken_links(page)) == ["a.md#best", "b.md", "c.svg"]


def test_pages_that_the_source_names_exist():
    folders = ("benchmarks", "docker", "examples", "runtime", "scripts", "service", "tests")
    patterns = ("*.py", "*.h", "*.cpp", "*.sh", "*.yaml", "Dockerfile")
    files = [ROOT / "Makefile", *(file for name in folders for each in patterns for file in (ROOT / name).rglob(each))]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []
