"""Small problems whose answers are known in closed form."""

import jax.numpy as jnp
import numpy as np

XS, YS = np.linspace(-1, 2, 5), np.linspace(-0.5, 1, 3)


class Quadratic:
    """Least squares on 37 examples: no symmetry between x and y, and no batch size divides it."""

    def __init__(self, size=37):
        rng = np.random.default_rng(1)
        self.data = rng.normal(size=(size, 4)).astype("f"), rng.normal(size=(size, 3)).astype("f")
        self.params, dx, dy = ({"w": rng.normal(size=(4, 3)).astype("f") * scale} for scale in (1, 1, 3))
        self.directions = dx, dy

    @staticmethod
    def loss(params, batch):
        return jnp.sum((batch[0] @ params["w"] - batch[1]) ** 2, axis=1)

    def exact(self, xs=XS, ys=YS):
        (a, b), (dx, dy) = self.data, self.directions
        weights = [[self.params["w"] + x * dx["w"].astype(float) + y * dy["w"] for x in xs] for y in ys]
        return np.sum((a @ np.array(weights) - b) ** 2, axis=-1).mean(-1)

    def surface(self, loss=None, **options):
        import lossland as ll

        given = {"params": self.params, "data": self.data, "directions": self.directions, "x": XS, "y": YS}
        return ll.surface(loss or self.loss, **(given | options))


ONE = np.zeros(1)
EXTREMES_ONLY = {"trace_probes": 0, "density_probes": 0}


def planted(eigenvalues):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(len(eigenvalues),) * 2))[0]
    matrix = rotation * eigenvalues @ rotation.T
    return (lambda w, _: w @ matrix @ w / 2), np.ones(len(eigenvalues), "f"), ONE


def norms(array, kept):
    """The norm for each index of the kept axes."""
    array = np.asarray(array, float)
    return np.sqrt(np.sum(array**2, tuple(set(range(array.ndim)) - {axis % array.ndim for axis in kept})))


LI_PREPROCESSING = "--mean 125.3 123.0 113.9 --std 63.0 62.1 66.7"


def li_flags(reference, name):
    return [
        *f"--model {name} {LI_PREPROCESSING}".split(),
        *("--checkpoint", reference / f"li2018/{name}.safetensors"),
        *("--data", reference / "cifar10/cifar10_10k.npz"),
    ]
