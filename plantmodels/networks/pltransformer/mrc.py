"""The multi-scale residual convolution block (§3.2), with depthwise multi-scale convolutions."""

from torch import Tensor, nn


class MRC(nn.Module):
    """The convolutional branch, on (B, C, H, W). It returns Z, and the caller adds the residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = 2 * width
        self.expand = _append_norm_and_relu(nn.Conv2d(width, hidden_width, 1, bias=False))
        self.t1 = _append_norm_and_relu(_create_depthwise(hidden_width, 1))
        self.t3 = _append_norm_and_relu(_create_depthwise(hidden_width, 3))
        self.t5 = _append_norm_and_relu(
            _create_depthwise(hidden_width, 3), _create_depthwise(hidden_width, 3)
        )
        self.norm = nn.BatchNorm2d(hidden_width)
        self.reduce = nn.Conv2d(hidden_width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        m = self.expand(x)  # Eq. 1
        multi_scale = self.t1(m) + self.t3(m) + self.t5(m)  # Eq. 2
        return self.reduce(self.norm(multi_scale + m.mean(dim=(2, 3), keepdim=True)))  # Eq. 3


def _append_norm_and_relu(*convolutions: nn.Conv2d) -> nn.Module:
    norm = nn.BatchNorm2d(convolutions[-1].out_channels)
    return nn.Sequential(*convolutions, norm, nn.ReLU(inplace=True))


def _create_depthwise(width: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=width, bias=False)
