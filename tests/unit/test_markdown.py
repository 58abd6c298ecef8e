"""The Markdown files point only at pages, headings and repository paths that exist."""

import re

import pytest

from harness.needs import ROOT

FOLDERS = ("benchmarks", "dashboards", "deploy", "docs", "examples", "tests")
PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *(
            page
            for folder in FOLDERS
            for page in (ROOT / folder).rglob("*.md")
            # Downloaded models and tools' caches bring Markdown files that are not ours.
            if not any(p == "models" or p.startswith(".") for p in page.relative_to(ROOT).parts)
        ),
    ]
)
FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
# A path with a placeholder in it, such as `tests/e2e/NAME` or `engines/{a,b}`, is not checked.
REPOSITORY_PATH = re.compile(r"(?<![\w/.-])(?:gateway|engines|tests)/[^\s:,#]*")
PLACEHOLDER = re.compile(r"[<{]|/[A-Z]{2,}(?:/|\.py|$)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives the page's headings. A repeated heading gets a number."""
    anchors = set()
    for heading in re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE):
        base = re.sub(r"[^\w\- ]", "", LINK.sub("", heading).lower()).replace(" ", "-")
        anchor, repeats = base, 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{base}-{repeats}"
        anchors.add(anchor)
    return anchors


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors_of(target)


@each_page
def test_relative_links_and_their_anchors_resolve(page):
    links = LINK.findall(CODE_SPAN.sub("", prose_of(page)))
    relative = [link for link in links if not re.match(r"[a-z]+:", link)]
    assert [link for link in relative if not resolves(link, page)] == []


@each_page
def test_repository_paths_in_backticks_exist(page):
    paths = REPOSITORY_PATH.findall(" ".join(CODE_SPAN.findall(prose_of(page))))
    literal = [path.rstrip("/") for path in paths if not PLACEHOLDER.search(path)]
    assert [path for path in literal if not any(ROOT.glob(path))] == []
