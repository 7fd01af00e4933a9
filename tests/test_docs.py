"""Runs each page's snippets in order, in an empty folder.

An `sh` block runs in bash, `python` blocks share one namespace, and one with `title="name"` is written to that file.
A block marked `norun` needs an install, a remote service, or never ends. A `text` block marked `output` shows lines
that the snippets print, with `...` for those left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import pages

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", TOP / "CHANGELOG.md", *sorted(TOP.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def as_script(page):
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for language, options, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title := re.search(r'title="(.+)"', options):
            lines.append(f"_pathlib.Path({title[1]!r}).write_text({code!r}, encoding='utf-8')")
        elif language == "sh" and "norun" not in options:
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
        elif language == "python" and "norun" not in options:
            lines.append(code)
    return "\n".join(lines) if len(lines) > 1 else None


def wording(line):
    """A line of output without its spacing, or the numbers and ids that differ between machines."""
    return " ".join(re.sub(r"\b[0-9a-f]{8,}\b|\d[\d,.]*", "0", line).split())


def shown_output(page):
    blocks = [code for _, options, code in BLOCK.findall(page.read_text(encoding="utf-8")) if "output" in options]
    return [line for code in blocks for line in code.splitlines() if line.strip() not in ("", "...")]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if as_script(page)], ids=lambda page: page.name)
def test_every_snippet_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.delenv("FEATURESTORE_TRACKING")
    monkeypatch.setenv("COLUMNS", "200")  # a narrow terminal would turn tables on their side
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (script := tmp_path / "snippets.py").write_text(as_script(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    printed = {wording(line) for line in (done.stdout + done.stderr).splitlines()}
    assert [line for line in shown_output(page) if wording(line) not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    targets = [(page.parent / file if file else page, anchor) for file, anchor in links]
    assert [file for file, _ in targets if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in targets if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    readme = prose(TOP / "README.md")
    assert [page.name for page in TOP.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_pages_match_the_code():
    stale = [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run: python -m docs.generate"
