import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr
from lossland.experiments import QUESTIONS

import lossland as ll

ROOT = Path(__file__).parents[1]


def check_outputs(folder, name):
    rows = json.loads((folder / f"{name}.json").read_text())
    assert rows and all(list(row) == ["claim", "value", "stderr", "expected", "holds"] for row in rows)
    assert all(isinstance(row["holds"], bool) for row in rows)
    assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_an_experiment_repeats_exactly_and_redraws_from_its_result(cli, tmp_path):
    cli("run quickstart --preset smoke --out first")
    command = [sys.executable, "-m", "experiments.quickstart", "--preset", "smoke", "--out", tmp_path / "second"]
    subprocess.run(command, cwd=ROOT, check=True)
    xr.testing.assert_identical(ll.load("first/quickstart.nc"), ll.load("second/quickstart.nc"))
    check_outputs(tmp_path / "first", "quickstart")
    cli("plot first/quickstart.nc --out again.svg")
    assert "training accuracy" in Path("again.svg").read_text()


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
