"""PyTorch's own checkpoint files, read without running any code that they hold."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import LosslandError
from .limits import check_claim

SUFFIXES = (".t7", ".th", ".pt", ".pth")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise LosslandError('reading it needs PyTorch: pip install ".[torch]" in lossland\'s folder') from None
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_claim(sum(member.file_size for member in archive.infolist()))
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LosslandError(
            "not a plain PyTorch state dict: it is damaged, or holds objects whose code lossland will not "
            "run; save model.state_dict() instead"
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPERS if key in content), content)
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise LosslandError("holds no state dict")
    check_claim(sum(4 * tensor.numel() for tensor in content.values()))
    return {name: tensor.detach().float().numpy() for name, tensor in content.items()}
