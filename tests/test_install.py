"""The package as users get it, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_quickstart(source, tmp_path):
    def run(*command, **options):
        subprocess.run(command, cwd=tmp_path, check=True, **options)

    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(*pip, "wheel", "--no-deps", "./clone")
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, package)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "lossland"}
    assert (site / "lossland/plot/page.html").exists()
    environment = os.environ | {"PYTHONPATH": str(site)}
    where = f"import lossland.experiments.quickstart as q; assert q.__file__.startswith({str(site)!r})"
    run(sys.executable, "-c", where, env=environment)
    run(site / "bin/lossland", "run", "quickstart", "--preset", "smoke", env=environment)
    assert (tmp_path / "results/quickstart.png").exists()
