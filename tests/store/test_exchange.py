"""Files to and from Li et al.'s code, PyTorch and ParaView, and files of earlier releases."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import h5py
import jax
import numpy as np
import pytest
from problems import XS, YS, Quadratic

import lossland as ll
from lossland.store import torch_names

FIXTURES = Path(__file__).parents[1] / "fixtures"
PREPROCESSING = {"mean": [0.0], "std": [1.0]}


def test_a_result_of_format_version_1_opens_whole():
    result = ll.load(FIXTURES / "surface_v1.nc")
    np.testing.assert_allclose(result["loss"], Quadratic().exact(), rtol=1e-5)
    assert set(result.data_vars) == {"loss", "loss_stderr", "examples"} and ll.settings(result)["rtol"] == 0


def test_a_checkpoint_of_format_version_1_opens_whole():
    stored, data = ll.load_checkpoint(FIXTURES / "checkpoint_v1.safetensors"), ll.load_data("digits")
    assert [snapshot.step for snapshot in stored.snapshots] == [0, 400] and len(stored.losses) == 400
    assert ll.evaluate(stored.loss, stored.params, data.test, state=stored.state)["accuracy"] > 0.85


def test_a_later_format_and_an_oversized_claim_are_refused(tmp_path):
    ll.save(ll.load(FIXTURES / "surface_v1.nc").assign_attrs(format_version=2), tmp_path / "s.nc")
    with pytest.raises(ll.LosslandError, match="format version 2; upgrade"):
        ll.load(tmp_path / "s.nc")
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.create_dataset("xcoordinates", (2**40,), "f", chunks=True)
    with pytest.raises(ll.LosslandError, match="the limit is"):
        ll.load(tmp_path / "s.h5")


@pytest.mark.parametrize("name", ["surface_51x51", "curve_51", "unfinished_30x30"])
def test_their_surface_files_load_unchanged_and_plot(name, reference, cli):
    path = reference / f"foreign-h5/{name}.h5"
    with h5py.File(path) as file:
        theirs = file["train_loss"][()]
    result = ll.load(path)
    np.testing.assert_array_equal(result["loss"], np.where(theirs == -1, np.nan, theirs))
    np.testing.assert_array_equal(result["examples"] == 0, theirs == -1)
    cli("plot --view contour --out p.png", path)


def test_a_surface_that_is_not_square_goes_to_their_layout_and_back(tmp_path):
    q, path = Quadratic(), tmp_path / "s.h5"
    # Their loop: an (nx, ny) array, filled through ravel() in meshgrid's order.
    theirs = -np.ones((len(XS), len(YS)))
    for index, (x, y) in enumerate(list(zip(*map(np.ravel, np.meshgrid(XS, YS)), strict=True))[:-1]):
        theirs.ravel()[index] = q.exact([x], [y]).item()
    with h5py.File(path, "w") as file:
        file.update({"xcoordinates": XS, "ycoordinates": YS, "train_loss": theirs})
    result = ll.load(path)
    np.testing.assert_allclose(result["loss"].values.flat[:-1], q.exact().flat[:-1])
    assert np.isnan(result["loss"][-1, -1])
    ll.export(result, tmp_path / "again.h5")
    with h5py.File(tmp_path / "again.h5") as file:
        np.testing.assert_array_equal(file["train_loss"], theirs)


def test_each_of_their_variables_has_its_own_unfinished_points(tmp_path):
    partial = np.array([5.0, 6, -1, -1])
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.update({"xcoordinates": np.arange(4.0), "train_loss": np.ones(4), "max_eig": partial})
    result = ll.load(tmp_path / "s.h5")
    ax = ll.plot.curve(result, variable="largest")
    assert ax.get_legend() is None and ax.get_title("right") == "unfinished: 2 of 4 points"
    ll.export(result, tmp_path / "again.h5")
    with h5py.File(tmp_path / "again.h5") as file:
        np.testing.assert_array_equal(file["max_eig"], partial)


def test_directions_are_written_as_their_code_wrote_them(reference, tmp_path):
    net, source = ll.nets.named("resnet56", (32, 32, 3), 10), reference / "li2018/resnet56_directions.h5"
    order = json.loads((reference / "li2018/expected.json").read_text())["resnet56"]["direction_order"]
    assert list(torch_names.parameter_names(net)) == order
    ll.save_directions(ll.load_directions(source, net), tmp_path / "d.h5", net)
    with h5py.File(source) as theirs, h5py.File(tmp_path / "d.h5") as ours:
        for name in (f"{axis}direction/{index}" for axis in "xy" for index in range(len(order))):
            np.testing.assert_array_equal(ours[name], theirs[name])


def test_a_vtp_file_has_the_surface_without_its_diverged_point(tmp_path):
    result = Quadratic().surface()
    result["loss"][0, 0] = np.nan
    ll.export(result, tmp_path / "s.vtp")
    arrays = {
        a.get("Name"): np.array(a.text.split(), float) for a in ElementTree.parse(tmp_path / "s.vtp").iter("DataArray")
    }
    points = arrays["points"].reshape(-1, 3)
    np.testing.assert_allclose(10 ** points[:, 2], [Quadratic().exact([x], [y]).item() for x, y, _ in points], 1e-5)
    corners = points[arrays["connectivity"].astype(int).reshape(-1, 4), :2]
    np.testing.assert_allclose(corners - corners[:, :1], [0.75 * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])] * 7)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_their_own_t7_file_holds_the_same_net(torch, reference):
    t7, converted = (
        ll.load_checkpoint(reference / f"li2018/resnet56.{suffix}", model="resnet56", **PREPROCESSING)
        for suffix in ("t7", "safetensors")
    )
    jax.tree.map(np.testing.assert_array_equal, (t7.params, t7.state), (converted.params, converted.state))


@pytest.mark.parametrize(("suffix", "shortcut"), [(".th", "_option_a"), (".pt", ""), (".t7", "_noshort")])
def test_a_pytorch_resnet_computes_the_same_here(torch, suffix, shortcut, tmp_path):
    from benchmarks.torch_nets import ResNet

    torch.manual_seed(0)
    model, x, path = ResNet(8, shortcut), torch.randn(4, 3, 12, 12), tmp_path / f"model{suffix}"
    model(x)
    tensors = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(tensors if suffix == ".pt" else {"state_dict": tensors, "best_prec1": 91.7}, path)
    ours = ll.load_checkpoint(path, model=f"resnet8{shortcut}", **PREPROCESSING)
    found = jax.jit(ours.net.apply)(ours.params, x.permute(0, 2, 3, 1).numpy(), ours.state)
    np.testing.assert_allclose(found, model.eval()(x).detach().numpy(), atol=1e-5)


def test_a_pickles_code_never_runs_and_damaged_files_give_one_line(torch, tmp_path):
    class Copies:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"state_dict": Copies()}, path := tmp_path / "model.pt")
    whole = path.read_bytes()
    for content in (whole, whole[:200], b"", b"some text"):
        path.write_bytes(content)
        with pytest.raises(ll.LosslandError, match=r"^[^\n]*model.pt[^\n]*$"):
            ll.load_checkpoint(path, model="resnet8", **PREPROCESSING)
    assert not (tmp_path / "ran").exists()


def test_a_file_with_only_eigenvalues_plots_as_their_ratio(cli):
    with h5py.File("eigenvalues.h5", "w") as file:
        file["xcoordinates"], file["ycoordinates"] = [0.0, 1], [0.0, 1]
        file["max_eig"], file["min_eig"] = [[2.0, 4], [8, -1]], [[-1.0, -1], [-1, 1]]
    result = ll.load("eigenvalues.h5")
    np.testing.assert_array_equal(result["ratio"], [[0.5, 0.25], [0.125, np.nan]])
    assert ll.plot.contour(result).figure.axes[-1].get_ylabel() == "|smallest / largest eigenvalue|"
    cli("plot eigenvalues.h5 --out e.svg")
    assert "smallest / largest" in Path("e.svg").read_text()
