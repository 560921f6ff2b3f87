"""`lossland line`, `plane` and `path`: the loss between checkpoints, and along training."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tyro

from ..errors import LosslandError
from .grids import Sampling, parse_grid, report
from .inputs import Checkpoints, Subject


@dataclass(kw_only=True)
class _Through(Checkpoints, Sampling):
    checkpoints: tyro.conf.Positional[tuple[Path, ...]]
    """Of one net, with one preprocessing."""
    points: int = 41
    """About so many along each axis, around the checkpoints."""
    x: str | None = None
    """START:STOP:COUNT instead, written as --x=-0.5:1.5:41."""
    statistics: Literal["recomputed", "stored"] = "recomputed"
    """Batch norm's: found anew at each point from up to 2,048 examples, or taken from the checkpoints."""

    def _models(self, *counts: int) -> tuple[Subject, list[Any]]:
        if not self.checkpoints or (counts and len(self.checkpoints) not in counts):
            wanted = " or ".join(map(str, counts)) or "one or more"
            raise LosslandError(f"this takes {wanted} checkpoints; got {len(self.checkpoints)}")
        self.start(*self.checkpoints)
        first, *others = map(self.load, self.checkpoints)
        for path, other in zip(self.checkpoints[1:], others, strict=True):
            if other.net != first.net:
                raise LosslandError(f"{path} holds another net than {self.checkpoints[0]}")
            if other.loss != first.loss:
                raise LosslandError(
                    f"{path} has another loss, mean or std than {self.checkpoints[0]}, so no one loss holds for both; "
                    "train them on the same examples"
                )
        subject = self.subject_of(first)
        # Statistics and bends are fitted, so they never see the test split.
        on_training_split = (
            subject if self.split == "train" else replace(self, split="train", examples=None).subject_of(first)
        )
        self._training_data = on_training_split.data
        return subject, [first, *others]

    def _compute(self, surface: Any, subject: Subject, y: str | None = None) -> Any:
        from ..landscape.states import between_models

        options = self.running() | self.sampling(subject, self.seed) | parse_grid(self.x, y)
        if self.statistics == "recomputed":
            options["state"] = between_models(subject.loss, subject.params, subject.state, self._training_data)
        result = surface(subject.loss, subject.data, points=self.points, **options)
        report(result, self.out)
        return result


@dataclass(kw_only=True)
class _Connecting(_Through):
    match: bool = False
    """First reorder the hidden units of the later checkpoints to match the first."""
    partly: bool = False
    """With --match: leave units that cannot be followed as they are."""
    bend: int = 0
    """Train a Bezier curve between two checkpoints, for so many steps."""
    learning_rate: float = 0.03
    """For --bend, which takes the other defaults of `lossland train`."""

    def _ends(self, *counts: int) -> tuple[Subject, list[Any]]:
        import jax

        import lossland as ll

        if self.partly and not self.match:
            raise LosslandError("--partly needs --match")
        if self.bend and self.statistics == "stored":
            raise LosslandError("a bend has no stored statistics, so leave out --statistics")
        subject, models = self._models(*counts)
        for index, model in list(enumerate(models))[1:] if self.match else ():
            options: Any = {"state": model.state, "partly": self.partly, "key": jax.random.key(self.seed)}
            models[index] = found = ll.match_weights(
                subject.loss, subject.params, model.params, subject.data, **options
            )
            before, after = found.distances
            units = f"{sum(found.groups):,} units in {len(found.groups)} groups"
            print(f"matched {units}: the distance went from {before:.4g} to {after:.4g}")
            if found.unmatched:
                print(f"left as they were: units of {', '.join(found.unmatched)}")
        return subject, models

    def _curve(self, subject: Subject, models: list[Any]) -> Any:
        import jax

        import lossland as ll

        recipe, key = ll.Recipe(self.bend, learning_rate=self.learning_rate), jax.random.key(self.seed)
        first, second = (model.params for model in models)
        return ll.bezier_curve(subject.loss, first, second, self._training_data, recipe, key, state=subject.state)


def _through(models: list[Any]) -> Any:
    import lossland as ll

    return ll.plane_through([model.params for model in models], [model.state for model in models])


@dataclass(kw_only=True)
class Line(_Connecting):
    """Compute the loss on the line or on a curve between two checkpoints, and its barrier."""

    def __call__(self) -> None:
        import lossland as ll

        subject, models = self._ends(2)
        if self.bend:
            surface = self._curve(subject, models).surface
        else:
            is_matched = self.match and self.statistics == "recomputed"
            surface = (models[1] if is_matched else _through(models)).surface
        result = self._compute(surface, subject)
        if all((abs(result["x"] - end) < 1e-6).any() for end in (0, 1)):
            print(f"barrier: {ll.measures.loss_barrier(result):.4g}")


@dataclass(kw_only=True)
class Plane(_Connecting):
    """Compute the loss on the plane through three checkpoints, or through two and the bend of their curve."""

    y: str | None = None
    """As --x."""

    def __call__(self) -> None:
        if len(self.checkpoints) == 2 and not self.bend:
            raise LosslandError("two checkpoints span no plane; give a third, or --bend STEPS")
        subject, models = self._ends(2 if self.bend else 3)
        self._compute(self._curve(subject, models).plane if self.bend else _through(models).surface, subject, self.y)


@dataclass(kw_only=True)
class TrainingPath(_Through):
    """Compute the loss on a plane under a training path: a checkpoint's snapshots, or several checkpoints."""

    y: str | None = None
    """As --x."""
    plane: Literal["pca", "random"] = "pca"
    """Along the path's two principal components, or along filter-normalised random directions."""

    def __call__(self) -> None:
        import jax

        import lossland as ll

        subject, models = self._models()
        path = models if len(models) > 1 else models[0].snapshots
        if len(path) < 3:
            raise LosslandError("a path needs three or more checkpoints, or one from `lossland train --snapshots 20`")
        params, states = [model.params for model in path], [model.state for model in path]
        project: Any = ll.pca_plane
        if self.plane == "random":
            directions = ll.random_directions(
                jax.random.key(self.seed), params[-1], **subject.for_layout(self.batch_size)
            )
            project = partial(ll.project_path, directions=directions)
        self._compute(project(params, states=states).surface, subject, self.y)
