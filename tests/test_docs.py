import re
import runpy

import pytest
import typer

from d4r.cli import app
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code):
    names = {}
    exec(code, names)
    assert names.keys() > {"__builtins__"}


def headings(page):
    found = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in found}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in headings(target)), (name, anchor)


def test_the_commands_shown_have_the_options_shown():
    text = "".join(page.read_text() for page in PAGES)
    shown = re.findall(
        r"^d4r ([a-z]+)(.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE
    )
    commands = typer.main.get_command(app).commands
    assert len(shown) > 20
    for name, rest in shown:
        known = {each for option in commands[name].params for each in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r" (--?[a-z][a-z-]*)", rest)) <= known, rest


def test_the_chart_shows_the_benchmarks_figures():
    chart = runpy.run_path(ROOT / "scripts/speed_chart.py")["chart"]
    assert (ROOT / "docs/images/speed.svg").read_text() == chart() + "\n"
