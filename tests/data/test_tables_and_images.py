from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lossland as ll

TABLE = pd.DataFrame({"width": [1.5, 2.25, -3e-5, 1234.5], "kind": ["b", "None", "b", "é"], "count": [1, 2, 3, 4]})
SAVED = {
    "pandas": lambda: TABLE.to_csv().encode(),
    "pandas, twice": lambda: TABLE.reset_index(names="Unnamed: 0").to_csv().encode(),
    "tabs": lambda: TABLE.to_csv(sep="\t", index=False).encode(),
    "quoted": lambda: TABLE.to_csv(index=False, quoting=1).encode(),
    "Excel": lambda: TABLE.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "Excel in Europe": lambda: b"sep=;\n" + TABLE.to_csv(index=False, sep=";", decimal=",").encode("cp1252"),
    "Excel with margins": lambda: (
        b"Sizes,,,\n,,,\n" + TABLE.to_csv(index=False, lineterminator=",\n").encode() + b",,,\n"
    ),
    "broken title": lambda: b'"Sizes\nin cm",\n' + TABLE.to_csv().encode(),
    "typed": lambda: TABLE.to_csv(index=False).replace(",", ", ").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_is_the_same_however_it_was_saved(how, tmp_path):
    (tmp_path / "t.CSV").write_bytes(SAVED[how]())
    data = ll.load_data(tmp_path / "t.CSV", target="kind")
    np.testing.assert_array_equal(data.train[0], TABLE[["width", "count"]].to_numpy("f"))
    assert [data.classes[label] in ("b", "None") for label in data.train[1]] == [True, True, True, False]
    assert data.features == ("width", "count") and len(data.classes) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no column 'y'; its first line has a, b"),
        ("a,y\n1,2\n\n,3", "line 4 has no value for 'a'"),
        ("a,y\n1,2\nTotal,3", "line 3 has 'Total' for 'a'"),
        ("a,y\n1,2\n1,2\n1,?", r"line 4 has '\?' for 'y'"),
        ('a,y\n"1,234",2\n5,3', "decimals or thousands"),
        ("a;b;y\n1,5;1.234;2", "decimals or thousands"),
        ("a,y,y\n1,2,2", "two columns called 'y'"),
        ("a,y\n1,2,3\n4,5,6", "longer than its header"),
        ("a;y\n1.234;2\n987;3", "decimals or thousands"),
        ("a,y\n1,u\n2,NA\n3,v", "a class or a gap"),
        ("a,y\n1,cat\n  \n2,Cat", "different letter cases"),
        ("a,y\n", "no rows"),
        ("a\0,\0y\0", "UTF-16"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ll.LosslandError, match=f"t.csv: .*{message}"):
        ll.load_data(tmp_path / "t.csv", target="y")


def test_a_second_table_is_read_by_the_names_of_the_first(cli, refused, rng):
    table = pd.DataFrame({"a": rng.normal(size=90), "b": rng.normal(size=90), "y": np.repeat(["u", "v", "w"], 30)})
    table.to_csv("all.csv")
    table[table["y"] == "w"][["y", "b", "a"]].assign(note="text").to_csv("part.csv")
    table.assign(y="new").to_csv("new.csv")
    cli("train --model mlp --data all.csv --target y --steps 3 --out n.safetensors")
    line, net = (
        "surface --checkpoint n.safetensors --x=0:0:1 --overwrite --out s.nc",
        ll.load_checkpoint("n.safetensors"),
    )
    x, y = ll.load_data("all.csv", target="y").train
    for flags, rows in [("--data part.csv", slice(60, 90)), ("--data all.csv --examples 3", slice(0, 90, 30))]:
        cli(f"{line} --target y {flags}")
        assert ll.load("s.nc")["loss"].item() == pytest.approx(
            net.loss(net.params, (x[rows], y[rows]))["loss"].mean().item()
        )
    assert "class 'new', which is not among" in refused(f"{line} --target y --data new.csv")
    assert "needs --target" in refused(f"{line} --data all.csv")


def test_numbers_that_float32_would_spoil_are_kept_and_not_trained_on(cli, refused):
    times = 1.7e9 + np.arange(100.0)
    np.savez("t.npz", x_train=times[:, None], y_train=np.sin(times))
    np.testing.assert_array_equal(ll.load_data("t.npz").train[0][:, 0], times)
    assert "subtract an offset" in refused("train --model mlp --data t.npz --loss squared_error --out n.safetensors")


def saved(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_folders_of_images(cli, rng):
    pixels = rng.integers(256, size=(4, 2, 3), dtype=np.uint8)
    colour, turned = Image.fromarray(pixels), Image.Exif()
    turned[0x0112] = 6
    saved("set/train/dog/1.png", colour.convert("RGBA"))
    saved("set/train/dog/more/2.PNG", colour.rotate(90, expand=True), exif=turned)
    saved("set/train/cat/1.bmp", colour.quantize())
    saved("set/testing/dog/1.png", Image.fromarray(pixels[..., 0]))
    for junk in ("set/train/.DS_Store", "set/train/cat/Thumbs.db", "set/train/cat/._1.bmp", "set/README.md"):
        Path(junk).write_text("junk")
    data = ll.load_data("set")
    np.testing.assert_array_equal(data.train[0], [pixels] * 3)
    np.testing.assert_array_equal(data.test[0], [pixels[..., [0, 0, 0]]])
    assert (data.classes, data.train[1].tolist(), data.test[1].tolist()) == (("cat", "dog"), [0, 1, 1], [1])
    assert ll.load_data("set/testing").train[0].shape == (1, 4, 2, 1)
    saved("set/train/cat/2.png", colour.resize((3, 3)))
    with pytest.raises(ll.LosslandError, match="2.png is 3x3 pixels, but .*1.bmp is 2x4"):
        ll.load_data("set")
    Path("set/train/cat/2.png").write_text("junk")
    with pytest.raises(ll.LosslandError, match="2.png: cut off, damaged or not an image"):
        ll.load_data("set")


def test_sixteen_bit_images_keep_their_values(cli):
    for name in "ab":
        saved(f"set/{name}/1.png", Image.fromarray(np.full((2, 2), 40_000, np.uint16)))
    assert (ll.load_data("set").train[0] == 40_000).all()
