"""Layers of five libraries. Each has the axes that index its filters, from its documentation; the rest is still."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)
VECTORS, SEQUENCES, IMAGES = (np.ones(shape, "f") for shape in [(3, 4), (3, 5, 4), (3, 6, 6, 4)])
TOKENS = np.arange(15).reshape(3, 5) % 7


class Animal(NamedTuple):
    """`filters` maps the end of each moving leaf's path to its axes."""

    params: Any
    apply: Callable
    x: Any
    filters: dict[str, list[int]]


def linen(module, x, filters):
    return lambda: Animal(jax.eval_shape(module.init, KEY, x), module.apply, x, filters)


def haiku(function, x, filters):
    net = hk.without_apply_rng(hk.transform(function))
    return lambda: Animal(jax.eval_shape(net.init, KEY, x), net.apply, x, filters)


def equinox(make, x, filters, call=lambda model, x: model(x)):
    def apply(model, x):
        return jax.vmap(lambda one: call(model, one))(x)

    return lambda: Animal(eqx.filter_eval_shape(make), apply, x, filters)


def nnx(make, x, filters, call=lambda model, x: model(x)):
    def animal():
        from flax import nnx

        return Animal(nnx.eval_shape(lambda: make(nnx, nnx.Rngs(0))), call, x, filters)

    return animal


def bare(shapes, apply, x, filters):
    return lambda: Animal({name: jax.ShapeDtypeStruct(shape, "f") for name, shape in shapes.items()}, apply, x, filters)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, z, _):
        return z + nn.Dense(4)(nn.LayerNorm()(z)), None


class Scanned(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, z):
        stack = nn.scan(nn.remat(Layer), variable_axes={"params": self.axis}, split_rngs={"params": True}, length=4)
        return stack(name="body")(z, None)[0]


class TiedLanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, positions = nn.Embed(7, 4), self.param("where", nn.initializers.zeros, (9, 4))
        return embed.attend(nn.SelfAttention(2)(embed(tokens) + positions[:5]))


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, images):
        patches = nn.Conv(8, (3, 3), 3)(images).reshape(len(images), 4, 8)
        first = jnp.tile(self.param("first", nn.initializers.zeros, (1, 1, 8)), (len(images), 1, 1))
        z = jnp.concatenate([first, patches], 1) + self.param("where", nn.initializers.zeros, (1, 5, 8))
        probes = jnp.tile(self.param("probes", nn.initializers.zeros, (1, 2, 8)), (len(images), 1, 1))
        return nn.MultiHeadDotProductAttention(2, normalize_qk=True)(probes, z)


def llama(p, tokens):
    z = p["embed_tokens.weight"][tokens]
    for layer in range(2):
        normed = z * jax.lax.rsqrt(jnp.mean(z**2, -1, keepdims=True)) * p["gains"][layer]
        z = z + jax.nn.silu(normed @ p[f"{layer}.up_proj.weight"].T) @ p[f"{layer}.down_proj.weight"].T
    return z @ p["lm_head.weight"].T


def torch_conv(p, x):
    z = jax.lax.conv(x.transpose(0, 3, 1, 2), p["conv.weight"], (1, 1), "SAME") + p["conv.bias"][:, None, None]
    return z.mean((2, 3)) @ p["fc.weight"].T + p["fc.bias"]


def physics(p, x):
    def u(point):
        return jnp.tanh(jnp.tanh(point @ p["first"]) @ p["second"]) @ p["readout"]

    return jax.vmap(jax.hessian(u))(x)


def spectral_norm(p, x):
    u = p["w"] @ (jnp.ones(4) @ p["w"])
    return x @ (p["w"] / jnp.linalg.norm(u @ p["w"]))


def experts(p, x):
    return jnp.einsum("ni,nio->no", x, p["experts"][(x @ p["router"]).argmax(1)]) + x @ p["router"][:, :1]


ATTENTION = {f"{name}/kernel": [1, 2] for name in ("query", "key", "value")} | {"out/kernel": [2]}
LLAMA = {"embed_tokens.weight": (7, 4), "lm_head.weight": (7, 4)}
LLAMA |= {f"{layer}.{name}_proj.weight": (4, 4) for layer in range(2) for name in ("up", "down")}
ZOO = {
    "linen dense": linen(nn.Dense(4), VECTORS, {"kernel": [1]}),
    "linen general": linen(nn.DenseGeneral((2, 3), axis=(1, 2), use_bias=False), SEQUENCES, {"kernel": [2, 3]}),
    "linen einsum": linen(nn.Einsum((2, 4, 4), "nti,hoi->ntho"), SEQUENCES, {"kernel": [0, 1]}),
    "linen conv": linen(nn.Conv(4, (3, 3)), IMAGES, {"kernel": [3]}),
    "linen depthwise": linen(nn.Conv(4, (3,), feature_group_count=4), SEQUENCES, {"kernel": [2]}),
    "linen local": linen(nn.ConvLocal(2, (3, 3)), IMAGES, {"kernel": [0, 1, 3]}),
    "linen transposed": linen(nn.ConvTranspose(4, (3, 3)), IMAGES, {"kernel": [3]}),
    "linen flipped": linen(nn.ConvTranspose(4, (3, 3), transpose_kernel=True), IMAGES, {"kernel": [2]}),
    "linen attention": linen(nn.SelfAttention(2, use_bias=False), SEQUENCES, ATTENTION),
    "linen lstm": linen(nn.RNN(nn.OptimizedLSTMCell(4)), SEQUENCES, {"kernel": [1]}),
    "linen gru": linen(nn.RNN(nn.GRUCell(4)), SEQUENCES, {"kernel": [1]}),
    "linen weight norm": linen(nn.WeightNorm(nn.Dense(4)), VECTORS, {"kernel": [1]}),
    "linen scan": linen(Scanned(0), VECTORS, {"kernel": [0, 2]}),
    "linen scan on axis 1": linen(Scanned(1), VECTORS, {"kernel": [1, 2]}),
    "linen tied": linen(TiedLanguageModel(), TOKENS, ATTENTION | {"embedding": [0], "where": [0]}),
    "linen vit": linen(
        VisionTransformer(), IMAGES, ATTENTION | {"Conv_0/kernel": [3], "where": [0, 1], "probes": [0, 1]}
    ),
    "nnx linear": nnx(lambda nnx, rngs: nnx.Linear(4, 4, rngs=rngs), VECTORS, {"kernel": [1]}),
    "nnx embed": nnx(lambda nnx, rngs: nnx.Embed(7, 4, rngs=rngs), TOKENS, {"embedding": [0]}),
    "nnx attention": nnx(lambda nnx, r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r), SEQUENCES, ATTENTION),
    "nnx einsum": nnx(lambda nnx, rngs: nnx.Einsum("ni,oi->no", (4, 4), (4,), rngs=rngs), VECTORS, {"kernel": [0]}),
    "nnx lora": nnx(
        lambda nnx, rngs: nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs),
        VECTORS,
        {"kernel": [1], "lora_a": [1], "lora_b": [1]},
    ),
    "equinox mlp": equinox(lambda: eqx.nn.MLP(4, 4, 4, 1, key=KEY), VECTORS, {"weight": [0]}),
    "equinox conv": equinox(lambda: eqx.nn.Conv2d(6, 6, 3, key=KEY), IMAGES, {"weight": [0]}),
    "equinox transposed": equinox(lambda: eqx.nn.ConvTranspose1d(5, 5, 3, key=KEY), SEQUENCES, {"weight": [0]}),
    "equinox embedding": equinox(lambda: eqx.nn.Embedding(7, 4, key=KEY), TOKENS[0], {"weight": [0]}),
    "equinox gru": equinox(
        lambda: eqx.nn.GRUCell(4, 4, key=KEY), VECTORS, {"weight_ih": [0], "weight_hh": [0]}, lambda m, x: m(x, x)
    ),
    "equinox attention": equinox(
        lambda: (eqx.nn.LayerNorm((5, 4)), eqx.nn.MultiheadAttention(2, 4, key=KEY)),
        SEQUENCES,
        {"proj/weight": [0]},
        lambda model, x: model[1](*[model[0](x)] * 3),
    ),
    "haiku linear": haiku(lambda x: hk.Linear(4)(hk.LayerNorm(-1, True, True)(x)), VECTORS, {"/w": [1]}),
    "haiku transposed": haiku(lambda x: hk.Conv2DTranspose(4, 3)(x), IMAGES, {"/w": [2]}),
    "haiku channels first": haiku(lambda x: hk.Conv2D(4, 3, data_format="NCHW")(x), IMAGES, {"/w": [3]}),
    "haiku lstm": haiku(lambda x: hk.LSTM(4)(x, hk.LSTMState(x, x))[0], VECTORS, {"/w": [1]}),
    "haiku embed": haiku(lambda x: hk.Embed(7, 4)(x), TOKENS, {"embeddings": [0]}),
    "haiku stack": haiku(lambda x: hk.layer_stack(4)(lambda z: hk.Linear(4)(z))(x), VECTORS, {"/w": [0, 2]}),
    "bare outputs last": bare({"w": (4, 4), "b": (4,)}, lambda p, x: x @ p["w"] + p["b"], VECTORS, {"w": [1]}),
    "bare outputs first": bare({"w": (4, 4), "b": (4,)}, lambda p, x: x @ p["w"].T + p["b"], VECTORS, {"w": [0]}),
    "bare llama": bare(LLAMA | {"gains": (2, 4)}, llama, TOKENS, {"weight": [0]}),
    "bare torch conv": bare(
        {"conv.weight": (3, 4, 3, 3), "conv.bias": (3,), "fc.weight": (3, 3), "fc.bias": (3,)},
        torch_conv,
        IMAGES,
        {"weight": [0]},
    ),
    "bare misnamed": bare(
        {"scale": (4, 4), "beta": (4, 1), "kernel": (1, 4)},
        lambda p, x: (x * p["kernel"]) @ p["scale"] @ p["beta"],
        VECTORS,
        {"scale": [1], "beta": [1]},
    ),
    "bare product": bare(
        {"a": (3, 2), "b": (2, 2), "c": (2, 4)},
        lambda p, x: x @ (p["a"] @ p["b"] @ p["c"]).T,
        VECTORS,
        {"a": [0], "b": [0], "c": [0]},
    ),
    "haiku one-hot": haiku(lambda x: hk.Embed(7, 4, lookup_style="ONE_HOT")(x), TOKENS, {"embeddings": [0]}),
    "bare label tower": bare(
        {"labels": (7, 5), "first": (5, 6), "second": (6, 4)},
        lambda p, x: x @ (jnp.tanh(p["labels"] @ p["first"]) @ p["second"]).T,
        VECTORS,
        {"labels": [0], "first": [1], "second": [1]},
    ),
    "bare latents": bare(
        {"latents": (3, 7), "w": (7, 4), "b": (4,)},
        lambda p, x: x @ (p["latents"] @ p["w"] + p["b"]).T,
        VECTORS,
        {"latents": [0], "w": [1]},
    ),
    "bare graph attention": bare({"att": (5, 4)}, lambda p, x: (x * p["att"]).sum(2), SEQUENCES, {"att": [0]}),
    "bare physics": bare(
        {"first": (4, 3), "second": (3, 3), "readout": (3,)},
        physics,
        VECTORS,
        {"first": [1], "second": [1], "readout": []},
    ),
    "bare spectral norm": bare({"w": (4, 4)}, spectral_norm, VECTORS, {"w": [1]}),
    "bare experts": bare(
        {"experts": (3, 4, 5), "router": (4, 3)}, experts, VECTORS, {"experts": [0, 2], "router": [1]}
    ),
    "bare written out": bare({"w": (4, 4)}, lambda p, x: (x[:, None] * p["w"]).sum(2), VECTORS, {"w": [0]}),
    "bare bias row": bare({"w": (5, 3)}, lambda p, x: x @ p["w"][:4] + p["w"][4], VECTORS, {"w": [1]}),
}
