"""Matching Li et al.'s ResNet-56s to copies whose units were shuffled."""

import time

import jax
import numpy as np

import lossland as ll

from .common import cifar, li_net
from .planting import shuffled_conv_net


def matching() -> None:
    print("\nWeight matching to a shuffled copy, once, compiling included")
    data = tuple(array[:512] for array in cifar())
    for name in ("resnet56", "resnet56_noshort"):
        net = li_net(name)
        params, state = shuffled_conv_net(net.net, net.params, net.state, np.random.default_rng(0))
        started = time.perf_counter()
        matched = ll.match_weights(net.loss, net.params, params, data, state=state)
        seconds = time.perf_counter() - started
        equal = jax.tree.leaves(jax.tree.map(lambda a, b: np.ravel(a == b), net.params, matched.params))
        barrier = ll.measures.loss_barrier(matched.surface(net.loss, data, points=3, progress=False))
        before, after = matched.distances
        print(
            f"  {name:18}{seconds:6.1f} s: {sum(matched.groups):,} units, {np.concatenate(equal).mean():.3%} of the "
            f"weights in place, distance {before:.3g} to {after:.3g}, barrier {barrier:.2g}"
        )
