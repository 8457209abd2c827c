"""The multi-scale dilated convolutional attention block (§3.2)."""

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from plantmodels.networks.pltransformer.config import PLTransformerConfig
from plantmodels.networks.pltransformer.dilated_attention import compute_dilated_attention
from plantmodels.networks.pltransformer.gathered_attention import compute_gathered_attention


class MDCA(nn.Module):
    """The attention branch, on (B, C, H, W). Its output includes the residual."""

    def __init__(self, width: int, head_count: int, config: PLTransformerConfig) -> None:
        super().__init__()
        self.head_count = head_count
        self.dilations = tuple(config.dilations)
        self.cpe = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.dropout = nn.Dropout(config.attention_dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = Mlp(width, int(width * config.mlp_ratio))

    def attend_windows(self, qkv: Tensor) -> Tensor:
        """Apply Eq. 4, from (B, H, W, 3, heads, D) to (B, H, W, heads, D). Kernels patch this."""
        q, k, v = qkv.unbind(3)
        if torch.compiler.is_exporting():  # shifted views would be thousands of graph nodes
            return compute_gathered_attention(q, k, v, self.dilations)
        return compute_dilated_attention(q, k, v, self.dilations)

    def forward_attention(self, x: Tensor) -> Tensor:
        """Apply Eq. 4-5 to `x` (B, H, W, C)."""
        qkv = self.qkv(x).unflatten(3, (3, self.head_count, -1))
        return self.project(self.attend_windows(qkv).flatten(3))

    def forward(self, x: Tensor) -> Tensor:
        x = (x + self.cpe(x)).permute(0, 2, 3, 1)  # Eq. 6
        x = x + self.dropout(self.forward_attention(self.attention_norm(x)))
        x = x + self.mlp(self.mlp_norm(x))
        return x.permute(0, 3, 1, 2)
