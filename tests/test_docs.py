"""The manual still matches the tree: its links, the files that it names, and the errors that it quotes."""

import ast
import re
from pathlib import Path

import hf_parallel

ROOT = Path(__file__).parents[1]
PACKAGE, DOCS = ROOT / "hf_parallel", ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", _prose(page))]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in _anchors(target)), f"{page} links to {path}#{anchor}"


def test_the_source_files_that_pages_name_exist():
    names = {name for page in PAGES for name in re.findall(r"`(?:python )?([\w/]+/\w+\.py)\b", _prose(page))}
    assert names
    assert not {name for name in names if not (ROOT / name).exists() and not (PACKAGE / name).exists()}


def test_the_pages_that_source_files_name_exist():
    files = [
        file for folder in ("hf_parallel", "recipes", "benchmarks", "tools") for file in ROOT.glob(f"{folder}/**/*.py")
    ]
    names = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert names
    assert not {name for name in names if not (ROOT / name).exists()}


def test_troubleshooting_quotes_messages_that_exist():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quotes = re.findall(r"^\| `([^`]+)` \|", _prose(DOCS / "how-to" / "troubleshooting.md"), re.MULTILINE)
    assert quotes
    assert not [quote for quote in quotes if quote not in strings]


def test_the_reference_has_every_public_name():
    listed = {name for page in PAGES for name in re.findall(r"^::: hf_parallel\.(\S+)", _prose(page), re.MULTILINE)}
    assert not set(hf_parallel.__all__) - listed
