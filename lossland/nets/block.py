"""The one block that plain and residual nets share."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError, check_choice
from ..own_code import object_named
from ..params.trees import PyTree, Scalar
from .branches import Gated, Pass, Site, as_branch
from .layers import ACTIVATIONS, Activation, Init, Mode, Norm, init_layer, init_norm, normalise

Shortcut = Literal["none", "identity", "projection"]
Placement = Literal["original", "norm_after_add", "act_before_add", "act_first", "preactivation"]
BranchInit = Literal["same", "small", "zero", "zero_scale", "fixup"]
Layers = dict[str, PyTree]

# He et al. 2016, figure 4: the steps of the stem, of a block and of the head.
# W is a weight layer, N a normalisation, A an activation and + the addition.
PLACEMENTS: dict[str, tuple[str, str, str]] = {
    "original": ("WNA", "WNAWN+A", ""),
    "norm_after_add": ("WNA", "WNAW+NA", ""),
    "act_before_add": ("WNA", "WNAWNA+", ""),
    "act_first": ("WN", "AWNAWN+", "A"),
    "preactivation": ("W", "NAWNAW+", "NA"),
}
SMALL_BRANCH_GAIN = 0.01


class BlockTrace(NamedTuple):
    """What happened inside one block. `sums` went into its activations."""

    input: Array
    sums: list[Array]
    branch: Array
    shortcut: Array
    output: Array


@dataclass(frozen=True)
class Block:
    """`shortcut(z) + scale * branch(z)`, where the branch has two weight layers or is your own.

    Where the size changes, "identity" subsamples and pads with zeros (option A of He et al. 2015) and
    "projection" learns a normalised linear map (option B). "none" makes the net plain. One key gives
    the same branch weights whatever the shortcut. Layers have biases only without normalisation.

    `branch_init` sets the branch's last layer to a hundredth ("small") or to zero ("zero"), multiplies
    the branch by a trained scalar that starts at zero ("zero_scale"), or zeroes the last layer and
    divides the first by the root of the number of blocks ("fixup").

    `branch` is a `Branch`, a pair (init, apply), a Linen module, or a class of Linen or NNX modules. A class is given
    those of `width` (or `features`), `fan_in`, `window`, `stride` and `rngs` that it names. The branch takes the place
    of all that comes before the addition, and counts as two layers of a net's depth. `placement`, `norm` and `init`
    then decide the stem, the head and what follows the addition: an activation, or with "preactivation" nothing.

    >>> block = ll.nets.Block("none", placement="preactivation", norm="layer", activation="gelu")
    >>> plain = ll.nets.DeepMLP(64, 10, depth=20, block=block)
    """

    shortcut: Shortcut = "identity"
    placement: Placement = "original"
    norm: Norm = "batch"
    activation: Activation = "relu"
    scale: Scalar = 1.0
    init: Init = "he"
    branch_init: BranchInit = "same"
    branch: Any = None

    def __post_init__(self) -> None:
        check_choice("shortcut", self.shortcut, get_args(Shortcut))
        check_choice("placement", self.placement, PLACEMENTS)
        check_choice("norm", self.norm, get_args(Norm))
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("init", self.init, get_args(Init))
        check_choice("branch_init", self.branch_init, get_args(BranchInit))
        if self.activation == "crelu" and self.placement not in ("act_first", "preactivation"):
            raise LosslandError('crelu doubles the width, so it needs placement="preactivation"')
        if self.init == "looks_linear" and self.activation != "crelu":
            raise LosslandError('init="looks_linear" needs activation="crelu"')
        if self.branch is not None:
            object.__setattr__(self, "branch", as_branch(self.branch))
            if self.branch_init not in ("same", "zero_scale"):
                raise LosslandError(
                    f'branch_init="{self.branch_init}" needs to know the branch\'s last layer; scale that in your own '
                    'init, or take "zero_scale"'
                )

    @classmethod
    def around(cls, branch: Any) -> "Block":
        """The default block with this branch. A block stays as it is, and "FILE.py:NAME" runs that file to get it."""
        branch = object_named(branch, "--branch") if isinstance(branch, str) else branch
        return branch if isinstance(branch, Block) else cls(branch=branch)

    @property
    def _steps(self) -> tuple[str, str]:
        """Before and after the addition."""
        before, after = PLACEMENTS[self.placement][1].split("+")
        return (before if self.branch is None else ""), after

    @property
    def _resizes_first(self) -> bool:
        """Whether the branch is given the signal after its change of size."""
        return self.branch is not None and not self.branch.resizes

    @property
    def widening(self) -> int:
        """Outputs of the activation for each of its inputs."""
        return 2 if self.activation == "crelu" else 1

    def init_steps(
        self, key: Array, steps: str, fan_in: int, fan_out: int, window: int = 0, gains: tuple[float, ...] = (1.0, 1.0)
    ) -> tuple[Layers, Layers]:
        """Parameters and statistics of a run of steps, named layer1, norm1, layer2 and norm2."""
        params: Layers = {}
        state, width = {}, fan_in
        for position, step in enumerate(steps):
            count = steps[: position + 1].count(step)
            if step == "W":
                init = "orthogonal" if self.init == "looks_linear" and position == 0 else self.init
                params[f"layer{count}"] = init_layer(
                    jax.random.fold_in(key, count),
                    init,
                    width,
                    fan_out,
                    window=window,
                    bias=self.norm == "none",
                    gain=gains[count - 1],
                )
                width = fan_out
            elif step == "N":
                params[f"norm{count}"], state[f"norm{count}"] = init_norm(self.norm, width)
            elif step == "A":
                width *= self.widening
        return params, state

    def apply_steps(
        self, steps: str, params: Layers, state: Layers, z: Array, mode: Mode, stride: int = 1, done: str = ""
    ) -> tuple[Array, Layers, list[Array]]:
        """The output, the statistics used and each activation's input, for the steps after `done`."""
        used, sums = {}, []
        for position, step in enumerate(steps):
            count = (done + steps[: position + 1]).count(step)
            if step == "W":
                z = params[f"layer{count}"](z, stride if count == 1 else 1)
            elif step == "N":
                name = f"norm{count}"
                z, used[name] = normalise(self.norm, params[name], state[name], z, mode)
            else:
                sums.append(z)
                z = ACTIVATIONS[self.activation](z)
        return z, used, sums

    def init_block(
        self, key: Array, fan_in: int, fan_out: int, *, window: int = 0, stride: int = 1, blocks: int = 1
    ) -> tuple[Layers, Layers]:
        """One block of a net that has `blocks` of them: dense, or convolutional if `window` is given."""
        gains = {"small": (1.0, SMALL_BRANCH_GAIN), "zero": (1.0, 0.0), "fixup": (blocks**-0.5, 0.0)}
        if self.branch is None:
            steps, chosen = "+".join(self._steps), gains.get(self.branch_init, (1.0, 1.0))
            params, state = self.init_steps(key, steps, fan_in, fan_out, window, chosen)
        else:
            params, state = self.init_steps(key, self._steps[1], fan_out, fan_out)
            site = Site(fan_out, fan_out, window, 1) if self._resizes_first else Site(fan_out, fan_in, window, stride)
            params["branch"], state["branch"] = self.branch.start(key, site, ACTIVATIONS[self.activation])
        if self.branch_init == "zero_scale":
            params["gain"] = jnp.zeros(())
        projects = self.shortcut == "projection" or (self.shortcut == "none" and self._resizes_first)
        if projects and (fan_in != fan_out or stride != 1):
            params["projection"], state["projection"] = self.init_steps(
                jax.random.fold_in(key, 0), "WN", fan_in, fan_out, min(window, 1)
            )
        return params, state

    def apply_block(
        self,
        params: Layers,
        state: Layers,
        z: Array,
        mode: Mode = "eval",
        *,
        stride: int = 1,
        keep: Array | None = None,
        route: Array | None = None,
        key: Array | None = None,
    ) -> tuple[BlockTrace, Layers]:
        """The block's trace and the statistics used. `key` is for a branch of your own.

        A false `keep` deletes the block, leaving only its change of size. `route` holds two factors for
        the gradient, through the shortcut and through the branch, and changes no value.
        """
        before, after = self._steps
        branch, used, sums = self.apply_steps(before, params, state, z, mode, stride)
        if "projection" in params:
            carried, used["projection"], _ = self.apply_steps(
                "WN", params["projection"], state["projection"], z, mode, stride
            )
        else:
            # A stride of 2 goes with twice the width.
            carried = _subsample_and_pad(z, stride, branch.shape[-1] if before else z.shape[-1] * stride)
        shortcut = jnp.zeros_like(carried) if self.shortcut == "none" else carried
        if self.branch is not None:
            how = Pass(mode, key, ACTIVATIONS[self.activation], sums)
            found, used["branch"] = self._own_branch(params["branch"], state["branch"], z, carried, stride, how)
            branch, shortcut = self._gated(found, shortcut)
        branch = branch * (self.scale * params.get("gain", 1.0))
        if route is not None:
            shortcut, branch = _scale_gradient(shortcut, route[0]), _scale_gradient(branch, route[1])
        output, used_after, last = self.apply_steps(after, params, state, shortcut + branch, mode, done=before)
        if keep is not None:
            output = jnp.where(keep, output, carried)
        return BlockTrace(z, sums + last, branch, shortcut, output), used | used_after

    def _own_branch(
        self, params: PyTree, state: PyTree, z: Array, carried: Array, stride: int, how: Pass
    ) -> tuple[Array | Gated, PyTree]:
        given, stride = (carried, 1) if self._resizes_first else (z, stride)
        site = Site(carried.shape[-1], given.shape[-1], 3 if z.ndim == 4 else 0, stride)
        found, state = self.branch.run(params, state, given, site, how)
        values = found.values if isinstance(found, Gated) else found
        if (shape := getattr(values, "shape", type(values).__name__)) != carried.shape:
            raise LosslandError(f"the branch must give an array like its shortcut, {carried.shape}; got {shape}")
        return found, state

    def _gated(self, found: Array | Gated, shortcut: Array) -> tuple[Array, Array]:
        """The two terms of the addition."""
        if not isinstance(found, Gated):
            return found, shortcut
        if self.shortcut == "none":
            return found.values, shortcut
        return found.gate * found.values, (1 - found.gate) * shortcut


def _subsample_and_pad(z: Array, stride: int, width: int) -> Array:
    z = z[:, ::stride, ::stride] if stride > 1 else z
    extra = width - z.shape[-1]
    # Zeros go on both sides, as in the PyTorch ports whose checkpoints we read. Negative padding cuts.
    padding = [(0, 0, 0)] * (z.ndim - 1) + [(extra // 2, extra - extra // 2, 0)]
    return jax.lax.pad(z, jnp.zeros((), z.dtype), padding) if extra else z


def _scale_gradient(value: Array, factor: Array) -> Array:
    constant = jax.lax.stop_gradient(value)
    return constant + factor * (value - constant)
