"""Exact surfaces beside Li et al.'s loop and tuned variants of it."""

import copy
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.torch
import torch

import lossland as ll

from .common import (
    ON_GPU,
    TORCH_DEVICE,
    as_torch,
    cifar,
    command,
    li_flags,
    li_net,
    medians,
    mlp_twins,
    reference,
    report,
    seconds,
)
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


def command_line(flags: list[object], side: int) -> tuple[float, float]:
    """Points a second once running, and the seconds of start-up: imports, reading and compiling."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "s.nc"
        whole = command("surface", *flags, f"--x=-1:1:{side}", f"--y=-1:1:{side}", "--out", out)
        running = ll.load(out).attrs["seconds"]
    return side**2 / running, whole - running


def second_call(net: ll.Checkpoint, data: Any, side: int) -> Callable[[], float]:
    """Gives points a second of a whole call from Python, once an earlier one has compiled."""
    directions, axis = ll.random_directions(jax.random.key(0), net.params), np.linspace(-1, 1, side)
    call = partial(ll.surface, net.loss, net.params, data, directions, x=axis, y=axis, state=net.state, progress=False)
    call()
    return lambda: side**2 / seconds(call)


def _compare(title: str, unit: str, each: int, ours: Any, others: dict[str, Any]) -> None:
    _, cold = ours()
    found = medians({"lossland surface": ours, **others})
    found["lossland surface"], start_up = found["lossland surface"]
    title = f"{title} (start-up, apart: {cold:.1f} s, then {start_up:.1f} s with compiled programs on disk)"
    report(title, unit, {name: each * rate for name, rate in found.items()})


def resnet() -> None:
    examples, side, tuned_batch = (10_000, 7, 1024) if ON_GPU else (512, 4, 32)
    ours, twin, images = li_net("resnet56"), ResNet(56), tuple(array[:examples] for array in cifar())
    twin.load_state_dict(safetensors.torch.load_file(reference() / "li2018/resnet56.safetensors"))
    loop = partial(li_loop, twin.to(TORCH_DEVICE), as_torch(ours.loss, images), 3)
    others = {
        "ll.surface, a whole second call": second_call(ours, images, side),
        "Li et al.'s loop: NCHW, batch 128": loop,
        f"PyTorch, channels-last, batch {tuned_batch}": partial(loop, tuned_batch, channels_last=True),
    }
    flags = [*li_flags("resnet56"), "--examples", examples]
    _compare("ResNet-56 surface", "images/s", examples, partial(command_line, flags, side), others)
    square = jax.numpy.ones((2048, 2048))
    products = medians({"": lambda: seconds(lambda: jax.numpy.matmul(square, square, precision="highest"))})[""]
    print(f"  the matmul limit, at 0.25 GFLOP an image: {2 * 2048**3 / products / 0.2515e9:.0f} images/s")


def mlp() -> None:
    ours, twin, digits = mlp_twins()
    data, side = as_torch(ours.loss, digits), 101 if ON_GPU else 31
    others = {
        "ll.surface, a whole second call": second_call(ours, digits, side),
        "Li et al.'s loop: batch 128": partial(li_loop, twin, data, 8),
        "PyTorch, full batch": partial(li_loop, twin, data, 14, len(digits[1])),
    }
    with tempfile.TemporaryDirectory() as folder:
        ll.save_checkpoint(ours, file := Path(folder) / "mlp.safetensors")
        run = partial(command_line, ["--checkpoint", file, "--data", "digits"], side)
        _compare("56-layer MLP surface, 1,536 examples", "points/s", 1, run, others)


def figure1() -> None:
    """Li et al.'s pair, sampled, from the command line."""
    print("\nLi et al.'s Figure 1 on 10,000 images: 51x51 points at rtol = atol = 0.01")
    for name in ("resnet56", "resnet56_noshort"):
        flags = [*li_flags(name), "--directions", reference() / f"li2018/{name}_directions.h5"]
        rate, start_up = command_line([*flags, "--rtol", 0.01, "--atol", 0.01], 51)
        print(f"  {name:18}{51**2 / rate:8.1f} s, and {start_up:.1f} s of start-up", flush=True)
