"""How a net is trained: optimiser, schedule and augmentation."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..errors import LosslandError, check_at_least, check_choice, check_counts
from ..params.trees import Scalar, Whole

Optimiser = Literal["sgd", "adam"]
Schedule = Literal["cosine", "step", "constant"]
# Li et al. divide the rate by 10 at epochs 150, 225 and 275 of 300.
_STEP_DROPS = (150 / 300, 225 / 300, 275 / 300)
# What an optimiser or a schedule of optax's decides by itself.
_REPLACED_BY = {
    "optimiser": ("learning_rate", "momentum", "weight_decay", "schedule", "warmup", "clip"),
    "schedule": ("learning_rate", "warmup"),
}


@dataclass(frozen=True)
class Recipe:
    """How a net is trained: the optimiser, its schedule and the augmentation.

    SGD has Nesterov momentum. Gradients are clipped to norm `clip`, then `weight_decay * w` is added.

    `warmup` is the share of steps over which the rate rises from zero. `augment` pads each image by an
    eighth of its side, crops at random and flips half. The rate and the decay may be traced.

    `optimiser` may be any of optax's. It is then the whole update, so nothing is clipped, decayed or scheduled for it.
    `schedule` may be any function from the step to the learning rate itself, as optax's are.

    >>> built_in = ll.Recipe(steps=1000, optimiser="adam", learning_rate=1e-3, warmup=0.1)
    >>> from_optax = ll.Recipe(steps=1000, optimiser=optax.adamw(optax.cosine_decay_schedule(1e-3, 1000)))
    """

    steps: int = 1500
    batch_size: int = 128
    learning_rate: Scalar = 0.1
    optimiser: Optimiser | optax.GradientTransformation = "sgd"
    momentum: float = 0.9
    weight_decay: Scalar = 5e-4
    schedule: Schedule | optax.Schedule = "cosine"
    warmup: float = 0.0
    clip: float | None = 1.0
    augment: bool = False

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size"):
            if isinstance(count := getattr(self, name), float) and count.is_integer():
                object.__setattr__(self, name, int(count))
        check_counts(1, steps=self.steps, batch_size=self.batch_size)
        if self.steps >= 2**31:
            raise LosslandError(f"steps must be under 2**31; got {self.steps}")
        rates = {name: getattr(self, name) for name in ("learning_rate", "weight_decay", "momentum", "warmup")}
        check_at_least(0, **{name: rate for name, rate in rates.items() if isinstance(rate, int | float)})
        if callable(self.learning_rate):
            raise LosslandError("learning_rate must be a number; give an optax schedule as schedule=")
        if callable(self.optimiser):
            raise LosslandError("optimiser must be made already, as in optax.adamw(1e-3); got a function")
        if not hasattr(self.optimiser, "update"):
            check_choice("optimiser", self.optimiser, get_args(Optimiser))
        if not callable(self.schedule):
            check_choice("schedule", self.schedule, get_args(Schedule))
        self._check_nothing_is_ignored()
        if self.clip is not None and not self.clip > 0:
            raise LosslandError(f"clip must be positive, or None; got {self.clip}")

    def _check_nothing_is_ignored(self) -> None:
        # Saying that there is none of something agrees with what happens.
        harmless: dict[str, Any] = {"weight_decay": 0, "schedule": "constant", "clip": None}
        for own in [name for name in _REPLACED_BY if not isinstance(getattr(self, name), str)]:
            for name in _REPLACED_BY[own]:
                value, default = getattr(self, name), getattr(Recipe, name)
                if isinstance(value, jax.core.Tracer) or value not in (default, harmless.get(name, default)):
                    raise LosslandError(f"your own {own} takes the place of {name}; set that inside it")

    @property
    def has_own_code(self) -> bool:
        return not all(isinstance(getattr(self, name), str) for name in _REPLACED_BY)

    @property
    def description(self) -> dict[str, Any]:
        """The settings that count, with no code."""
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        for own, replaced in _REPLACED_BY.items():
            if not isinstance(found.get(own, ""), str):
                found = {name: value for name, value in found.items() if name not in replaced} | {own: "own"}
        return found

    def rate(self, step: Whole) -> Array:
        """The learning rate at a step."""
        if not isinstance(self.optimiser, str):
            raise LosslandError("this recipe's rate is inside its optax optimiser")
        if callable(self.schedule):
            return jnp.asarray(self.schedule(step))
        done = jnp.asarray(step) / self.steps
        shapes = {
            "cosine": (1 + jnp.cos(jnp.pi * done)) / 2,
            "step": 0.1 ** jnp.sum(done >= jnp.array(_STEP_DROPS)),
            "constant": jnp.ones(()),
        }
        rising = jnp.minimum(1, (step + 1) / max(self.warmup * self.steps, 1))
        return self.learning_rate * shapes[self.schedule] * rising

    def transformation(self) -> optax.GradientTransformation:
        if not isinstance(self.optimiser, str):
            return self.optimiser
        return optax.chain(
            optax.identity() if self.clip is None else optax.clip_by_global_norm(self.clip),
            optax.add_decayed_weights(self.weight_decay),
            optax.trace(self.momentum, nesterov=True) if self.optimiser == "sgd" else optax.scale_by_adam(),
            optax.scale_by_learning_rate(self.rate),
        )


def crop_and_flip(key: Array, images: Array) -> Array:
    if images.ndim != 4:
        raise LosslandError(f"crop-and-flip needs images; got examples of shape {images.shape[1:]}")
    margin = max(1, images.shape[1] // 8)
    padded = jnp.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    corner_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(corner_key, (len(images), 3), 0, 2 * margin + 1).at[:, 2].set(0)
    crops = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, images.shape[1:]))(padded, corners)
    return jnp.where(jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1)), crops[:, :, ::-1], crops)
