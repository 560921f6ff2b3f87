"""Folders of images, with a folder for each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import LosslandError, reading
from ..store.limits import check_claim
from .contents import Contents, numbered

_TRAIN_NAMES, _TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
# What operating systems and data sets leave beside images.
_NOT_IMAGES = (".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml")
_GREY, _DEEP = ("1", "L", "LA"), ("F", "I", "I;16", "I;16B", "I;16L")


def holds_classes(folder: Path) -> bool:
    return bool(_folders(folder))


def read_images(folder: Path, classes: Sequence[str]) -> Contents:
    """CLASS/IMAGE, or the same under train/ and test/. Classes are numbered in the order of their names."""
    # A folder of images that is called train holds a class.
    inside = {child.name.lower(): child for child in _folders(folder) if _folders(child)}
    roots = {"train": next((inside[name] for name in _TRAIN_NAMES if name in inside), folder)}
    if roots["train"] != folder and (tests := [inside[name] for name in _TEST_NAMES if name in inside]):
        roots["test"] = tests[0]
    files = {split: _by_class(root) for split, root in roots.items()}
    classes = tuple(classes or files["train"])
    images = _stacked([file for split in files.values() for own in split.values() for file in own])
    arrays, start = {}, 0
    for split, by_class in files.items():
        labels = numbered([name for name, own in by_class.items() for _ in own], classes)
        arrays[f"x_{split}"], arrays[f"y_{split}"] = images[start : start + len(labels)], labels
        start += len(labels)
    return Contents(arrays, classes=classes)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _folders(folder: Path) -> list[Path]:
    return [child for child in sorted(folder.iterdir()) if child.is_dir() and not _is_hidden(Path(child.name))]


def _by_class(root: Path) -> dict[str, list[Path]]:
    found = {}
    for folder in _folders(root):
        shown = (file for file in sorted(folder.rglob("*")) if not _is_hidden(file.relative_to(folder)))
        found[folder.name] = [file for file in shown if file.is_file() and file.suffix.lower() not in _NOT_IMAGES]
        if not found[folder.name]:
            raise LosslandError(f"the class folder {folder} holds no images")
    if not found:
        raise LosslandError(f"{root} must hold a folder of images for each class")
    within = {tuple(child.name for child in _folders(root / name)) for name in found}
    if len(within) == 1 and len(within.pop()) > 1:
        raise LosslandError(
            f"the classes may be the folders in {root} or those in each of them; name one of the latter"
        )
    return found


def _stacked(files: Sequence[Path]) -> np.ndarray:
    """Grey images get three channels if any other has colour. Transparency is dropped."""
    modes = {}
    for file in files:
        with reading(file, "an image"), Image.open(file) as image:
            modes[image.mode] = file
            check_claim(len(files) * image.width * image.height * len(image.getbands()))
    deep = modes.keys() & _DEEP
    if deep and len(deep) < len(modes):
        raise LosslandError(f"{modes[deep.pop()]} has more than 8 bits a pixel, unlike others; convert them all alike")
    mode = None if deep else "L" if modes.keys() <= set(_GREY) else "RGB"
    images = [_pixels(file, mode) for file in files]
    for file, pixels in zip(files, images, strict=True):
        if pixels.shape != images[0].shape:
            sizes = ["x".join(map(str, one.shape[1::-1])) for one in (pixels, images[0])]
            raise LosslandError(f"{file} is {sizes[0]} pixels, but {files[0]} is {sizes[1]}; resize them all alike")
    return np.stack(images)


def _pixels(file: Path, mode: str | None) -> np.ndarray:
    with reading(file, "an image"), Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored)
        # A palette may hold transparency, which Pillow drops only from RGBA without a warning.
        image = image.convert("RGBA") if image.mode == "P" else image
        pixels = np.atleast_3d(np.asarray(image.convert(mode) if mode else image))
        if (
            "A" in image.getbands()
            and np.ptp(np.asarray(image.getchannel("A")))
            and not np.ptp(pixels, axis=(0, 1)).any()
        ):
            raise LosslandError("has its picture in its transparency alone; put it on a background")
        return pixels
