import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr
from lossland.experiments import QUESTIONS, runner
from plot.proofing import faults

import lossland as ll

ROOT = Path(__file__).parents[1]


def check_outputs(folder, name):
    rows = json.loads((folder / f"{name}.json").read_text())
    assert rows and all(list(row) == ["claim", "value", "stderr", "expected", "holds"] for row in rows)
    assert all(isinstance(row["holds"], bool) for row in rows)
    assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert (folder / f"{name}.txt").read_text().startswith(f"{name}: ")


def test_an_experiment_repeats_exactly_and_redraws_from_its_result(cli, tmp_path):
    cli("run quickstart --preset smoke --out first")
    command = [sys.executable, "-m", "experiments.quickstart", "--preset", "smoke", "--out", tmp_path / "second"]
    subprocess.run(command, cwd=ROOT, check=True)
    xr.testing.assert_identical(ll.load("first/quickstart.nc"), ll.load("second/quickstart.nc"))
    check_outputs(tmp_path / "first", "quickstart")
    cli("plot first/quickstart.nc --figure-width 3.25 --out again.svg")
    assert ">training loss" in Path("again.svg").read_text() and 'width="234pt"' in Path("again.svg").read_text()


def test_further_figures_are_numbered_and_replace_no_other_file(cli, refused):
    Path("a-2.pdf").write_text("mine")
    assert "a-2.pdf exists" in refused("plot --out a.pdf", ROOT / "figures/features.nc")
    cli("plot --out b.pdf", ROOT / "figures/features.nc")
    cli("plot --out b.svg", ROOT / "figures/features.nc")
    assert {file.name for file in Path().glob("b*")} == {"b.pdf", "b-2.pdf", "b.svg", "b-2.svg", "b.txt"}
    assert "width must be from" in refused("run xor --figure-width 0")


@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.parametrize("width", [3.25, *(pytest.param(width, marks=pytest.mark.slow) for width in (5.5, 6.75))])
def test_each_experiment_fits_a_papers_widths(name, width):
    result = ll.load(ROOT / f"figures/{name}.nc")
    with ll.plot.paper_style():
        plates = runner.draw(result, width)
        assert [(plate.figure.get_figwidth(), faults(plate.figure)) for plate in plates] == [(width, [])] * len(plates)
    failed = [claim.claim for claim in runner.module_of(name).claims(result) if not claim.holds]
    assert all(claim in plates[0].figure.get_supxlabel().replace("\n", " ") for claim in failed)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUESTIONS)
def test_each_pdf_is_small_and_has_no_type_3_font(name, cli):
    cli("plot --figure-width 6.75 --out a.pdf", ROOT / f"figures/{name}.nc")
    for content in map(Path.read_bytes, Path().glob("*.pdf")):
        assert len(content) < 1e6 and b"/Type3" not in content and b"/FontFile2" in content


def test_run_all_names_what_it_left_out(cli, refused, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LOSSLAND_CACHE", str(tmp_path))
    cli("run all --skip", *(QUESTIONS.keys() - {"li2018"}))
    assert "left out li2018" in capsys.readouterr().out
    assert "lossland fetch" in refused("run li2018")
    assert "lossland list" in refused("run nothing")


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_gallery_has_each_experiment_with_the_claims_of_its_result(name):
    module, figures = importlib.import_module(f"lossland.experiments.{name}"), ROOT / "figures"
    assert set(module.PRESETS) == {"smoke", "default", "paper"}
    assert f"figures/{name}.png" in (ROOT / "docs/gallery.md").read_text()
    stored = json.loads((figures / f"{name}.json").read_text())
    found = module.claims(ll.load(figures / f"{name}.nc"))
    assert [(row["claim"], row["holds"]) for row in stored] == [(claim.claim, claim.holds) for claim in found]


def test_figures_stay_under_15_mb():
    assert sum(file.stat().st_size for file in (ROOT / "figures").iterdir() if file.suffix != ".pdf") < 15e6


def test_a_claim_needs_two_standard_errors_and_finite_numbers():
    assert ll.claims.above("", [1, 3], -0.1) == ("", 2, 1, "> -0.1", True)
    assert not ll.claims.above("", [1, 3], 0.1).holds and not ll.claims.below("", [1, 3], 3.9).holds
    assert not ll.claims.always("", [1, float("nan")], least=0).holds


@pytest.mark.slow
def test_run_all_smoke(cli, tmp_path):
    cli("run all --preset smoke")
    for name in QUESTIONS:
        check_outputs(tmp_path / "results", name)
        cli(f"plot results/{name}.nc --out {name}.png")
