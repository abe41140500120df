"""The networks of `long_models.py` in PyTorch, with checkpoints placed by hand."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 64  # between the checkpoints of a series


class UNet(nn.Module):
    """Each convolution has a checkpoint, with its norm and its ReLU. The channels are last."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        widths = [(1, width), (width, 2 * width), (2 * width, 4 * width)]
        widths += [(6 * width, 2 * width), (3 * width, width)]
        pairs = (pair for given, made in widths for pair in ((given, made), (made, made)))
        self.stack = nn.ModuleList(
            nn.Sequential(nn.Conv3d(a, b, 3, padding=1), nn.BatchNorm3d(b), nn.ReLU(True))
            for a, b in pairs
        )
        self.last = nn.Conv3d(width, 2, 1)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = x.permute(0, 4, 1, 2, 3), []
        for number, layer in enumerate(self.stack):
            if number in (2, 4):
                skips.append(x)
                x = nn.functional.max_pool3d(x, 2)
            elif number in (6, 8):
                x = torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1)
            x = checkpoint(layer, x, use_reentrant=False)
        return self.last(x)


class LSTMs(nn.Module):
    def __init__(self, features: int, width: int = 128) -> None:
        super().__init__()
        self.stack, self.last = nn.LSTM(features, width, 2, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states = None
        for piece in x.split(STEPS, 1):
            states = checkpoint(
                lambda *given: self.stack(*given)[1], piece, states, use_reentrant=False
            )
        return self.last(states[0][-1])
