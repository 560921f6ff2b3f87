"""distilgpt2's top eigenvalue on eight short texts, beside a power iteration in PyTorch. Each has its own process."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from examples import distilgpt2

TEXTS = 8
# PyHessian's rule: stop when the value changes by less than this share.
_CHANGE = 1e-3


def _ours() -> tuple[float, float]:
    params, data = distilgpt2.weights(), distilgpt2.tokenised(distilgpt2.sentences()[:TEXTS])
    started = time.perf_counter()
    return distilgpt2.top_eigenvalue(params, data), time.perf_counter() - started


def _power_iteration() -> tuple[float, float]:
    import torch
    from transformers import AutoModelForCausalLM

    from .common import TORCH_DEVICE

    # The fused attention kernels have no second derivative.
    model = AutoModelForCausalLM.from_pretrained(distilgpt2.MODEL, attn_implementation="eager").to(TORCH_DEVICE)
    data = distilgpt2.tokenised(distilgpt2.sentences()[:TEXTS])
    batch = {name: torch.tensor(array).long().to(TORCH_DEVICE) for name, array in data.items()}
    started, weights = time.perf_counter(), list(model.parameters())
    loss = model(**batch, labels=torch.where(batch["attention_mask"] > 0, batch["input_ids"], -100)).loss
    gradient = torch.autograd.grad(loss, weights, create_graph=True)
    torch.manual_seed(0)
    image, last, value = [torch.randn_like(weight) for weight in weights], 1.0, 0.0
    while abs(value - last) > _CHANGE * abs(last):
        length = sum(part.square().sum() for part in image) ** 0.5
        vector = [part / length for part in image]
        image = list(torch.autograd.grad(gradient, weights, vector, retain_graph=True))
        last, value = value, float(sum((a * b).sum() for a, b in zip(image, vector, strict=True)))
    return value, time.perf_counter() - started


def _with_memory(solve: Callable[[], tuple[float, float]]) -> tuple[float, float, float]:
    return *solve(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def language_model() -> None:
    print(f"\nTop eigenvalue of distilgpt2 on {TEXTS} texts, once, compiling included")
    for name, solve in [("ll.spectrum", _ours), ("power iteration in PyTorch", _power_iteration)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            value, seconds, memory = process.submit(_with_memory, solve).result()
        print(f"  {name:30}{value:10.6g}{seconds:8.1f} s{memory:8.2f} GiB", flush=True)
