"""PyTorch twins of lossland's nets, written the usual way."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ConvBlock(nn.Module):
    """`variant` is a model name's ending: "" (option B), "_option_a" or "_noshort"."""

    def __init__(self, fan_in: int, fan_out: int, variant: str) -> None:
        super().__init__()
        stride = fan_out // fan_in
        self.conv1, self.bn1 = nn.Conv2d(fan_in, fan_out, 3, stride, 1, bias=False), nn.BatchNorm2d(fan_out)
        self.conv2, self.bn2 = nn.Conv2d(fan_out, fan_out, 3, 1, 1, bias=False), nn.BatchNorm2d(fan_out)
        self.variant, self.extra, self.shortcut = variant, fan_out - fan_in, nn.Sequential()
        if self.extra and not variant:
            self.shortcut = nn.Sequential(nn.Conv2d(fan_in, fan_out, 1, stride, bias=False), nn.BatchNorm2d(fan_out))

    def forward(self, z: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(z)).relu()))
        if self.extra and self.variant == "_option_a":
            z = functional.pad(z[:, :, ::2, ::2], (0, 0, 0, 0, self.extra // 2, self.extra // 2))
        return (branch if self.variant == "_noshort" else branch + self.shortcut(z)).relu()


class ResNet(nn.Module):
    def __init__(self, depth: int, variant: str = "") -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(*(ConvBlock(width if i else before, width, variant) for i in range((depth - 2) // 6)))
            for before, width in [(16, 16), (16, 32), (32, 64)]
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))).mean((2, 3)))


def _normalised(fan_in: int, fan_out: int) -> nn.Module:
    return nn.Sequential(nn.Linear(fan_in, fan_out, bias=False), nn.BatchNorm1d(fan_out))


class ResMLP(nn.Module):
    def __init__(self, depth: int, width: int = 48) -> None:
        super().__init__()
        self.stem = _normalised(64, width)
        self.branches = nn.ModuleList(
            nn.Sequential(_normalised(width, width), nn.ReLU(), _normalised(width, width))
            for _ in range(depth // 2 - 1)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        z = self.stem(x.flatten(1)).relu()
        for branch in self.branches:
            z = (z + branch(z)).relu()
        return self.head(z)


def scalar_net_gradient(depth: int, seed: int, width: int = 200, points: int = 256) -> Tensor:
    """df/dx of a centred plain ScalarNet."""
    torch.manual_seed(seed)
    x = torch.linspace(-2, 2, points)[:, None].requires_grad_()
    hidden = (x * torch.randn(width) + torch.randn(width)).relu()
    for _ in range(depth - 1):
        z = hidden @ (torch.randn(width, width) * (2 / width) ** 0.5)
        hidden = (z - z.mean(0).detach()).relu()
    return torch.autograd.grad((hidden @ torch.randn(width) * (2 / width) ** 0.5).sum(), x)[0]
