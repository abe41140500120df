"""Three of the models in `budget_models.py` in PyTorch, with a checkpoint on each block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()

        def normed(*arguments: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(*arguments), nn.BatchNorm2d(arguments[1]))

        parts = normed(inputs, width, 1, stride), normed(width, width, 3, 1, 1)
        self.body = nn.Sequential(parts[0], nn.ReLU(True), parts[1], nn.ReLU(True))
        self.body.append(normed(width, 4 * width, 1))
        self.shortcut = (
            nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


class UNetBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.body = nn.Conv2d(inputs, width, 1), nn.Sequential()
        for _ in range(2):
            self.body.extend([nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1)])
        self.norm, self.heads, self.last = (
            nn.LayerNorm(width),
            nn.Linear(width, 96),
            nn.Linear(32, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = (x := self.first(x)) + self.body(x)
        if x.shape[-1] > 32:
            return x
        heads = (
            self.heads(self.norm(x.flatten(2).mT)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.last(attended).mT.reshape(x.shape)


def torch_step(name: str, checkpoints: bool) -> Callable[[], tuple[Any, int]]:
    """Returns a forward and backward pass that gives the gradients and their bytes."""
    if name == "ResNet50":
        stem = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        blocks, inputs, x = [nn.Sequential(*stem)], 64, torch.rand(16, 3, 224, 224)
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(count):
                blocks.append(Bottleneck(inputs, width, 2 if width > 64 and not index else 1))
                inputs = 4 * width
        blocks.append(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)))
    elif name == "U-Net":
        blocks = [UNetBlock(*sizes) for sizes in ((3, 16), (16, 32), (32, 64), (96, 32), (48, 16))]
        blocks, x = [*blocks, nn.Conv2d(16, 3, 1)], torch.rand(8, 3, 64, 64)
    else:
        options: Any = {
            "dropout": 0.0,
            "activation": "gelu",
            "batch_first": True,
            "norm_first": True,
        }
        layers = [nn.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(6)]
        for layer in layers:
            layer.dropout1.p = 0.1
        blocks, x = [nn.Embedding(500, 128), *layers], torch.randint(500, (4, 512))
    model = nn.ModuleList(blocks)

    def step() -> tuple[Any, int]:
        y, skips = x, []
        for index, block in enumerate(model):
            if name == "U-Net" and index in (1, 2):
                skips.append(y)
                y = functional.avg_pool2d(y, 2)
            elif name == "U-Net" and index in (3, 4):
                y = torch.cat([functional.interpolate(y, scale_factor=2), skips.pop()], 1)
            y = checkpoint(block, y, use_reentrant=False) if checkpoints else block(y)
        results = torch.autograd.grad(y.square().mean(), [*model.parameters()], allow_unused=True)
        return results, sum(g.nbytes for g in results if g is not None)

    return step
