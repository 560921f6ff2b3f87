"""`lossland train`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError
from ..own_code import object_named
from ..store.files import check_writable
from .inputs import some_examples
from .process import reuse_freed_memory


@dataclass(kw_only=True)
class Train:
    """Train a net. The same command continues an interrupted run."""

    model: str | None = None
    """resnet20, resnet20_noshort, resnet20_option_a, resmlp32, resmlp32_noshort (any depth), or mlp-128-64."""
    data: str
    """`digits`, `mnist1d`, an .npz, a CSV or TSV table, folders of images, CIFAR-10's archive, or IDX files."""
    out: Path
    """The checkpoint to write (.safetensors)."""
    branch: str | None = None
    """Your own branch for the blocks of a resnet or a resmlp, as FILE.py:NAME."""
    net: str | None = None
    """Your own net instead of --model, as FILE.py:NAME."""
    target: str | None = None
    """For a table: the column to predict."""
    width: int | None = None
    """Filters in a resnet's first stage (16), or units in a resmlp's layers (48)."""
    loss: Literal["cross_entropy", "squared_error"] = "cross_entropy"
    outputs: int | None = None
    """By default one a class or target column. Squared error on whole numbers needs it: 1 regresses on them."""
    steps: int = 1500
    batch_size: int = 128
    learning_rate: float = 0.1
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup: float = 0.0
    """The share of steps over which the rate rises."""
    clip: float = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    augment: bool = False
    """Random crops and flips."""
    snapshots: int = 0
    """How many states along the way to keep in the checkpoint."""
    examples: int | None = None
    """Use the first N training examples."""
    channels: Literal["first", "last"] | None = None
    """Where the images' channel axis is, if their shape does not say."""
    seed: int = 0
    overwrite: bool = False
    """Start afresh, replacing the file even if it could be continued."""

    def __call__(self) -> None:
        reuse_freed_memory()
        import jax

        import lossland as ll

        check_writable(self.out, ".safetensors")
        if (self.model is None) == (self.net is None):
            raise LosslandError("give either --model or --net")
        if self.net and (self.branch or self.width or self.outputs):
            raise LosslandError("--net gives the whole net, so --branch, --width and --outputs cannot be used with it")
        flags = {field.name: getattr(self, field.name) for field in fields(ll.Recipe)}
        flags["clip"] = self.clip or None
        recipe = ll.Recipe(**flags)
        data = ll.load_data(self.data, channels=self.channels, target=self.target)
        splits = {"train": some_examples(data, data.train, self.examples)} | ({"test": data.test} if data.test else {})
        x, y = splits["train"]
        net = object_named(self.net, "--net") if self.net else self._named_net(data, splits)
        loss = ll.Objective(net, self.loss, features=data.features, classes=data.classes).standardised(x)
        for split in splits.values():
            loss.check_targets(split)
        print(f"{self.model or self.net}: {loss.output_shape(x)[-1]} outputs, {self.loss.replace('_', ' ')}")
        key = jax.random.key(self.seed)
        run = ll.train(loss, (x, y), recipe, key, snapshots=self.snapshots, out=self.out, overwrite=self.overwrite)
        for name, split in splits.items():
            scores = ll.evaluate(loss, run.params, split, state=run.state)
            print(f"{name}: " + ", ".join(f"{metric} {value:.4g}" for metric, value in scores.items()))
        print(f"wrote {self.out}")

    def _named_net(self, data: Any, splits: dict[str, Any]) -> Any:
        import lossland as ll

        x, y = splits["train"]
        classes = max(2, *(int(labels.max()) + 1 for _, labels in splits.values())) if y.ndim == 1 else None
        classes = max(2, len(data.classes)) if data.classes else classes
        # Classes that count from 1 leave one empty. More gaps suggest a quantity.
        sparse = classes and classes > 1 + len(set(data.train[1].tolist()))
        if classes and self.outputs is None and (sparse or self.loss == "squared_error"):
            raise LosslandError(
                f"whole-number targets up to {classes - 1} may be classes (give --outputs {classes}) or values "
                "(give --loss squared_error --outputs 1)"
            )
        outputs = self.outputs or classes or y.shape[1]
        return ll.nets.named(str(self.model), x.shape[1:], outputs, self.width, self.branch)
