"""Runs each page's snippets in order, in an empty folder.

An `sh` block runs in bash, `python` blocks share one namespace, and one with `title="name"` is written to that file.
A block marked `norun` needs an install, a remote service, or never ends.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import pages

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted(TOP.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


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


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if as_script(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.delenv("FEATURESTORE_TRACKING")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (script := tmp_path / "snippets.py").write_text(as_script(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_pages_match_the_code():
    stale = [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run: python -m docs.generate"
