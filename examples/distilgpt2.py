"""distilgpt2 as a pure function over its own safetensors dict: its surface, gradient norms and top eigenvalue.

pip install ".[language]"
python examples/distilgpt2.py     # downloads 350 MB, and draws results/distilgpt2.png
"""

import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import lossland as ll

MODEL, LAYERS, HEADS, MOST_TOKENS = "distilbert/distilgpt2", 6, 12, 24
PARTS = {"attention in": "attn.c_attn", "attention out": "attn.c_proj", "MLP in": "mlp.c_fc", "MLP out": "mlp.c_proj"}
Params = dict[str, jax.Array]


def logits(params: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Padding may be on either side."""

    def dense(name: str, z: jax.Array) -> jax.Array:
        return z @ params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    def norm(name: str, z: jax.Array) -> jax.Array:
        unit = (z - z.mean(-1, keepdims=True)) * jax.lax.rsqrt(z.var(-1, keepdims=True) + 1e-5)
        return unit * params[f"transformer.{name}.weight"] + params[f"transformer.{name}.bias"]

    embedding, positions = params["transformer.wte.weight"], jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    z = embedding[ids] + params["transformer.wpe.weight"][positions]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        joined = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", z))
        queries, keys, values = (part.reshape(*ids.shape, HEADS, -1) for part in jnp.split(joined, 3, axis=-1))
        mixed = jax.nn.dot_product_attention(queries, keys, values, mask=mask[:, None, None] > 0, is_causal=True)
        z = z + dense(f"{layer}.attn.c_proj", mixed.reshape(z.shape))
        z = z + dense(f"{layer}.mlp.c_proj", jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", z))))
    return norm("ln_f", z) @ embedding.T


def loss(params: Params, batch: Any) -> dict[str, jax.Array]:
    """Each text's mean over its predicted tokens, with their count as its weight. So every token counts alike."""
    ids, mask = batch["input_ids"], batch["attention_mask"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, ids[:, :-1], mask[:, :-1]), ids[:, 1:])
    counted = mask[:, :-1] * mask[:, 1:]
    tokens = counted.sum(1)
    return {"loss": (losses * counted).sum(1) / jnp.maximum(tokens, 1), "sample_weight": tokens}


def weights() -> Params:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def tokenised(texts: Sequence[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int32),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int32),
    }


def sentences() -> list[str]:
    """The plain ones of the language reference that comes with Python, shuffled."""
    found = re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){3,}\.(?= )", " ".join(" ".join(topics.values()).split()))
    return np.random.RandomState(0).permutation(sorted(set(found))).tolist()


def problem() -> tuple[Any, Params, Any]:
    """For `lossland surface --function examples/distilgpt2.py:problem`."""
    return loss, weights(), tokenised(sentences())


def top_eigenvalue(params: Params, data: Any) -> float:
    only_the_top: Any = {"k": 1, "ends": "largest", "trace_probes": 0, "density_probes": 0}
    return ll.spectrum(loss, params, data, key=jax.random.key(0), tol=1e-2, **only_the_top)["largest"].item()


def norms_by_layer(params: Params, data: Any) -> xr.DataArray:
    def mean_loss(params: Params) -> jax.Array:
        found = loss(params, data)
        return jnp.average(found["loss"], weights=found["sample_weight"])

    groups = {f"{part} {i}": f"*.h.{i}.{name}.*" for part, name in PARTS.items() for i in range(LAYERS)}
    norms = jax.jit(lambda params: ll.gradient_norms(jax.grad(mean_loss)(params), groups))(params)
    table = np.reshape(list(norms.values()), (len(PARTS), LAYERS))
    return xr.DataArray(table, {"part": list(PARTS), "layer": np.arange(1, LAYERS + 1)})


def draw(result: xr.Dataset, width: float | None = None) -> Any:
    figure, (plane, layers) = ll.plot.panels(1, 2, width=width, least=17, aspect=0.9)
    ll.plot.contour(result, plane)
    for part, colour, marker in zip(PARTS, ll.plot.COLOURS, "os^v", strict=False):
        layers.plot(result.layer, result.gradient.sel(part=part), marker=marker, ms=3, color=colour, label=part)
    layers.set(xlabel="layer", ylabel="gradient norm", xticks=result.layer, ylim=(0, 1.5 * result.gradient.max()))
    layers.legend(frameon=False, ncols=2, loc="upper center", columnspacing=1, handlelength=1)
    ll.plot.letter([plane, layers], ["distilgpt2", f"gradients\nthe top eigenvalue is {result.top_eigenvalue:,.0f}"])
    return figure


def main(folder: Path = Path("results")) -> None:
    folder.mkdir(exist_ok=True)
    _, params, data = problem()
    few, axis = tokenised(sentences()[:8]), np.linspace(-0.5, 0.5, 13)
    measured = {"top_eigenvalue": top_eigenvalue(params, few), "gradient": norms_by_layer(params, few)}
    directions = ll.random_directions(jax.random.key(1), params, loss=loss, data=data)
    result = ll.surface(loss, params, data, directions, x=axis, y=axis, rtol=0.02, out=folder / "distilgpt2.nc")
    with ll.plot.paper_style():
        ll.plot.save(draw(result.assign(measured)), folder / "distilgpt2.png")
    ll.save(result.assign(measured), folder / "distilgpt2.nc")


if __name__ == "__main__":
    main()
