"""Timing, and the models that several benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from lossland.experiments.li_pair import LI_PREPROCESSING

import lossland as ll
from lossland.store import torch_names

from .torch_nets import ResMLP, ResNet

REPEATS = 3
ON_GPU = jax.default_backend() == "gpu"
TORCH_DEVICE = "cuda" if ON_GPU else "cpu"
if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("JAX has a GPU but PyTorch has none, so they cannot be compared; install its CUDA build")
# True float32, as lossland's default is.
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def reference() -> Path:
    if "LOSSLAND_REFERENCE_DATA" not in os.environ:
        raise ll.MissingData("set LOSSLAND_REFERENCE_DATA; docs/architecture.md says what it holds")
    return Path(os.environ["LOSSLAND_REFERENCE_DATA"])


def li_net(name: str) -> ll.Checkpoint:
    return ll.load_checkpoint(reference() / f"li2018/{name}.safetensors", model=name, **LI_PREPROCESSING)


@cache
def cifar() -> Any:
    return ll.load_data(reference() / "cifar10/cifar10_10k.npz").train


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def command(*words: object) -> float:
    """The seconds that a command of lossland's takes."""
    line = [sys.executable, "-m", "lossland", *map(str, words)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True).returncode)


def li_flags(name: str) -> list[object]:
    flags: list[object] = ["--checkpoint", reference() / f"li2018/{name}.safetensors", "--model", name]
    flags += ["--data", reference() / "cifar10/cifar10_10k.npz"]
    return [*flags, "--mean", *LI_PREPROCESSING["mean"], "--std", *LI_PREPROCESSING["std"]]


def medians(contestants: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each one's median measurement. They take turns, so that a slow minute costs all alike."""
    rounds = [{name: measure() for name, measure in contestants.items()} for _ in range(REPEATS)]
    return {name: np.median([one[name] for one in rounds], axis=0) for name in contestants}


def report(title: str, unit: str, rates: Mapping[str, float]) -> None:
    """The first entry is lossland's."""
    print(f"\n{title}")
    for name, rate in rates.items():
        print(f"  {name:58}{rate:10.4g} {unit}   lossland is {next(iter(rates.values())) / rate:.2f}x", flush=True)


def as_torch(loss: ll.Objective, data: Any) -> tuple[torch.Tensor, torch.Tensor]:
    x = np.array(loss.prepare(data[0])).transpose(0, 3, 1, 2)
    return torch.tensor(x).contiguous().to(TORCH_DEVICE), torch.tensor(data[1]).long().to(TORCH_DEVICE)


@cache
def mlp_twins() -> tuple[ll.Checkpoint, ResMLP, Any]:
    """A trained 56-layer residual MLP, the same net in PyTorch, and the digits."""
    data = ll.load_data("digits").train
    loss = ll.Objective(ll.nets.named("resmlp56", (8, 8, 1), 10)).standardised(data[0])
    ours = ll.train(loss, data, ll.Recipe(steps=300), jax.random.key(0))
    return ours, mlp_twin(ours.net, ours.params, ours.state), data


def resnet_twin(net: Any, params: Any, state: Any) -> ResNet:
    twin, tensors = ResNet(net.depth).eval(), torch_names.to_torch(params, torch_names.parameter_names(net))
    tensors |= torch_names.to_torch(state, torch_names.statistic_names(net))
    twin.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    return twin.to(TORCH_DEVICE)


def mlp_twin(net: Any, params: Any, state: Any) -> ResMLP:
    twin = ResMLP(net.depth).eval()

    def copy(pair: Any, params: Any, state: Any, count: int, block: Any = ...) -> None:
        norm, statistics = params[f"norm{count}"], state[f"norm{count}"]
        pair[0].weight.data = torch.tensor(np.array(params[f"layer{count}"].weight[block]).T).contiguous()
        sources = {
            "weight": norm.scale,
            "bias": norm.bias,
            "running_mean": statistics.mean,
            "running_var": statistics.var,
        }
        for name, source in sources.items():
            getattr(pair[1], name).data = torch.tensor(np.array(source[block]))

    copy(twin.stem, params["stem"], state["stem"], 1)
    for block, branch in enumerate(twin.branches):
        for count, pair in [(1, branch[0]), (2, branch[2])]:
            copy(pair, params["blocks"], state["blocks"], count, block)
    head = params["head"]["output"]
    twin.head.weight.data, twin.head.bias.data = (
        torch.tensor(np.array(head.weight).T),
        torch.tensor(np.array(head.bias)),
    )
    return twin.to(TORCH_DEVICE)
