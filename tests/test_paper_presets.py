"""Each paper preset on its own code path, at its full depth and with its augmentation, for a few steps."""

import numpy as np
import pytest
from lossland.experiments import QUESTIONS

import lossland as ll
from lossland.studies.modules import Experiment

pytestmark = pytest.mark.paper

FEW_STEPS = {"steps": 3, "batch_size": 4}
# Only counts shrink. Of a list of depths or widths, the largest stays.
LESS = {
    "quickstart": {"points": 3, "lines": 2},
    "shattered": {"seeds": 2, "theory_nets": 20},
    "regions": {"widths": [48]},
    "gradient_rank": {"depths": [50], "examples": 4},
    "depth_sweep": {"depths": [110], "snapshots": 2, "curve_examples": 4},
    "landscapes": {"depths": [110], "widths": [32], "wide_depth": 110, "points": 3, "fitted_loss": 1e30},
    "li2018": {"points": 3, "refine": 2},
    "ensemble": {"examples": 2, "paths": 1},
    "branch_init": {"curve_recipe": FEW_STEPS},
    "learning_rate": {"depths": [110], "rates": [0.003], "fitted_loss": 1e30},
    "curvature": {"points": 3, "map_examples": 2, "fitted_loss": 1e30},
    "trajectory": {"snapshots": 4, "points": 3},
    "sharpness": {"epochs": 1, "batch_sizes": [4, 8], "slices": 1},
    "transformer": {"depths": [1, 28], "rates": [1e-4], "examples": 2, "points": 3, "trained_loss": 1e30},
    "edge_of_stability": {"steps": 3, "deep_steps": 3, "measurements": 1, "depths": [62], "deep_rates": [0.002]}
    | {"rates": [0.005], "momentum_rates": [0.005], "adam_rates": [1e-5]},
    "connectivity": {"depths": [56], "widths": [16], "mlp_recipe": FEW_STEPS, "points": 3, "fitted_loss": 1e30},
}
# What is partly NaN by design: two experiments are about runs that diverge, and arrays of different sizes are padded.
MAY_BE_NAN = {
    "branch_init": {"curve", "error"},
    "learning_rate": {"loss", "test_error"},
    "trajectory": {"loss", "x", "y"},
    "transformer": {"gradient", "spread"},
    "connectivity": {"mlp_loss", "mlp_barrier"},
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_paper_preset_runs_and_gives_finite_numbers(name, tmp_path, request, rng):
    preset, settings = Experiment.find(name).preset("paper"), {"seeds": 1} | LESS.get(name, {})
    if hasattr(preset, "recipe"):
        settings["recipe"] = FEW_STEPS
    if getattr(preset, "data", None) == "cifar10":
        images, labels = rng.integers(256, size=(12, 32, 32, 3), dtype=np.uint8), np.arange(12) % 4
        if name == "li2018":
            settings["checkpoints"] = request.getfixturevalue("reference") / "li2018"
            cifar = np.load(settings["checkpoints"].parent / "cifar10/cifar10_10k.npz")
            images, labels = cifar["x_train"][:104], cifar["y_train"][:104]
            del settings["seeds"]
        settings["data"] = tmp_path / "images.npz"
        np.savez(settings["data"], x_train=images[4:], y_train=labels[4:], x_test=images[:4], y_test=labels[:4])
    elif hasattr(preset, "data"):
        settings["data"] = "digits"
    result = ll.run_experiment(name, "paper", out=tmp_path, **settings)
    assert {name for name, values in result.items() if values.isnull().any()} <= MAY_BE_NAN.get(name, set())
    assert all(values.notnull().any() for values in result.values())
    assert (tmp_path / f"{name}.png").exists()
