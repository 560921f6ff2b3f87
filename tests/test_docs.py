import doctest
import re
import shlex
from inspect import isfunction
from operator import attrgetter
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

import lossland as ll
from tools import api_pages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_manuals_code_runs_and_writes_what_it_names(page, cli):
    names = {}
    with jax.numpy_rank_promotion("allow"):
        for language, code in blocks(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            else:
                for line in code.replace("\\\n", "").splitlines():
                    cli("", *shlex.split(line)[1:])
    for written in re.findall(r'(?:save\w*\(.*, "|--out )([\w.]+\.\w+)', "".join(code for _, code in blocks(page))):
        assert Path(written).stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(".", "") for heading in headings]


@pytest.mark.slow
def test_the_manuals_study_is_the_example_and_runs(cli):
    example = ROOT / "examples/width_study.py"
    assert example.read_text() in (ROOT / "docs/experiments.md").read_text()
    cli("run", example, "--widths", 4, 8, "--seeds", 2)
    assert ll.load("results/width_study.nc").basin.shape == (2, 2) and Path("results/width_study.png").exists()


def test_the_api_pages_are_made_from_todays_docstrings():
    assert {path: path.read_text() for path in api_pages.pages()} == api_pages.pages(), "run `make docs`"
    assert {name for _, names in api_pages.PAGES.values() for name in names.split()} == set(ll.__all__)


def test_every_public_function_has_an_example():
    things = {name: attrgetter(name)(ll) for page in api_pages.PAGES for name in api_pages.names_on(page)}
    # These two need a download.
    assert [name for name, one in things.items() if isfunction(one) and ">>> " not in one.__doc__] == [
        "fetch",
        "fetched",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", api_pages.PAGES)
def test_the_examples_in_the_docstrings_give_what_they_show(page, cli, broadcasting, quickly):
    exec(api_pages.SETUP, names := {})
    runner, report = doctest.DocTestRunner(verbose=False), []
    for name in api_pages.names_on(page):
        text = attrgetter(name)(ll).__doc__ or ""
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, None), out=report.append)
        pyplot.close("all")
    assert runner.tries and not runner.failures, "".join(report)


def test_the_manuals_branch_is_the_example():
    assert (ROOT / "examples/bottleneck_block.py").read_text() in (ROOT / "docs/own-net.md").read_text()
