"""Exact surfaces beside Li et al.'s loop and tuned variants of it."""

import copy
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.torch
import torch

import lossland as ll

from .common import as_torch, cifar, li_net, medians, mlp_twins, reference, report, seconds
from .torch_nets import ResNet


def li_loop(model: Any, data: Any, side: int, batch_size: int = 128, channels_last: bool = False) -> float:
    """Points a second: eager, data in memory, weights reset at each point."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model, x = copy.deepcopy(model).eval().to(memory_format=layout), data[0].contiguous(memory_format=layout)
    weights = [p.detach().clone() for p in model.parameters()]

    def direction(w: torch.Tensor) -> torch.Tensor:
        if w.dim() < 2:
            return torch.zeros_like(w)
        d, filters = torch.randn_like(w), tuple(range(1, w.dim()))
        return d * w.square().sum(filters, keepdim=True).sqrt() / d.square().sum(filters, keepdim=True).sqrt()

    directions = [(direction(w), direction(w)) for w in weights]

    @torch.no_grad()
    def loop() -> None:
        for a, b in itertools.product(np.linspace(-1, 1, side).tolist(), repeat=2):
            for p, w, (dx, dy) in zip(model.parameters(), weights, directions, strict=True):
                p.data = w + a * dx + b * dy
            total = correct = 0.0
            for images, labels in zip(x.split(batch_size), data[1].split(batch_size), strict=True):
                logits = model(images)
                total += torch.nn.functional.cross_entropy(logits, labels).item() * len(labels)
                correct += (logits.argmax(1) == labels).sum().item()

    return side**2 / seconds(loop)


def command_line(flags: list[Any], side: int) -> tuple[float, float]:
    """Points a second once running, and the seconds of start-up: imports, reading and compiling."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "s.nc"
        command = [
            sys.executable,
            "-m",
            "lossland",
            "surface",
            *flags,
            f"--x=-1:1:{side}",
            f"--y=-1:1:{side}",
            "--out",
            out,
        ]
        whole = seconds(partial(subprocess.run, command, check=True, capture_output=True))
        running = ll.load(out).attrs["seconds"]
    return side**2 / running, whole - running


def _compare(title: str, unit: str, each: int, ours: Any, baselines: dict[str, Any]) -> None:
    found = medians({"lossland surface": ours, **baselines})
    found["lossland surface"], start_up = found["lossland surface"]
    report(f"{title} (start-up, apart: {start_up:.1f} s)", unit, {name: each * rate for name, rate in found.items()})


def resnet() -> None:
    ours, file, twin = li_net("resnet56"), reference() / "li2018/resnet56.safetensors", ResNet(56)
    twin.load_state_dict(safetensors.torch.load_file(file))
    data = as_torch(ours.loss, [array[:512] for array in cifar()])
    flags = ["--checkpoint", file, "--data", reference() / "cifar10/cifar10_10k.npz", "--model", "resnet56"]
    flags += ["--mean", *map(str, ours.loss.mean), "--std", *map(str, ours.loss.std), "--examples", "512"]
    baselines = {
        "Li et al.'s loop: NCHW, batch 128": partial(li_loop, twin, data, 3),
        "PyTorch, channels-last, batch 32": partial(li_loop, twin, data, 3, 32, channels_last=True),
    }
    _compare("ResNet-56 surface", "images/s", 512, partial(command_line, flags, 4), baselines)
    square = jax.numpy.ones((2048, 2048))
    products = medians({"": lambda: seconds(lambda: (square @ square).block_until_ready())})[""]
    print(f"  the matmul limit, at 0.25 GFLOP an image: {2 * 2048**3 / products / 0.2515e9:.0f} images/s")


def mlp() -> None:
    ours, twin, digits = mlp_twins()
    data = as_torch(ours.loss, digits)
    baselines = {
        "Li et al.'s loop: batch 128": partial(li_loop, twin, data, 8),
        "PyTorch, full batch": partial(li_loop, twin, data, 14, len(digits[1])),
    }
    with tempfile.TemporaryDirectory() as folder:
        ll.save_checkpoint(ours, file := Path(folder) / "mlp.safetensors")
        run = partial(command_line, ["--checkpoint", file, "--data", "digits"], 31)
        _compare("56-layer MLP surface, 1,536 examples", "points/s", 1, run, baselines)
