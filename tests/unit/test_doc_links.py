"""Every relative link in the Markdown pages names an existing file and, with an anchor, an existing heading."""

import re
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = sorted(REPOSITORY_ROOT.glob("*.md")) + sorted(REPOSITORY_ROOT.glob("docs/*.md"))
CODE_BLOCK_PATTERN = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
HEADING_PATTERN = re.compile(r"^#+ (.+)$", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)]+)\)")


def read_without_code_blocks(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text("utf-8"))


def convert_heading_to_anchor(heading):
    """Follow GitHub: lower case, no punctuation except hyphens and underscores, and a hyphen for each space."""
    return re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")


def read_anchors(page_path):
    headings = HEADING_PATTERN.findall(read_without_code_blocks(page_path))
    return {convert_heading_to_anchor(heading) for heading in headings}


def find_broken_links(page_path):
    broken_links = []
    for link in RELATIVE_LINK_PATTERN.findall(read_without_code_blocks(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in read_anchors(target_path)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=[path.stem for path in PAGE_PATHS])
def test_page_has_no_broken_links(page_path):
    assert find_broken_links(page_path) == []


def test_missing_file_and_missing_anchor_are_reported(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text(
        "## Using tf.distribute\n"
        "```sh\n# comment\n```\n"
        "[valid](#using-tfdistribute) [valid](page.md#using-tfdistribute) [external](https://example.com)\n"
        "[no file](missing.md) [no heading](page.md#comment)\n",
        "utf-8",
    )
    assert find_broken_links(page_path) == ["missing.md", "page.md#comment"]
