"""The overlap-attentive channel downsampler (§3.3)."""

import math

from timm.layers import LayerNorm2d
from torch import Tensor, nn

ECA_GAMMA = 2
ECA_B = 1


def compute_kernel_size(channel_count: int) -> int:
    """Return k of Eq. 8, rounded to the nearest odd number."""
    return int((math.log2(channel_count) + ECA_B) / ECA_GAMMA) | 1


class ChannelAttention(nn.Module):
    """Eq. 9-10, which describe efficient channel attention (ECA), with its padding and sigmoid."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        kernel_size = compute_kernel_size(channel_count)
        self.conv = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.conv(x.mean(dim=(2, 3))[:, None]).sigmoid()  # (B, 1, C)
        return x * weights[:, 0, :, None, None].to(x.dtype)


def create_downsampler(width: int, channel_attention: bool) -> nn.Module:
    """Create a block from (B, C, H, W) to (B, 2C, H/2, W/2), where C is `width`."""
    return nn.Sequential(
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        LayerNorm2d(2 * width),
        ChannelAttention(2 * width) if channel_attention else nn.Identity(),
    )
