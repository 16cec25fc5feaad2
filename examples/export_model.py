"""Train a small classifier of shapes, and export it to `shapes.mlir` and `shapes.npz`.

    pip install torch torch-mlir
    python examples/export_model.py

The model looks at noisy 24 x 24 pictures and gives the probabilities of a disc, a ring, a square
and a cross. Two convolutions feed one layer of self-attention. `shapes.mlir` is torch-mlir's
output, unedited. `shapes.npz` holds eight pictures (`arg0`) and PyTorch's answers (`result0`).
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_mlir import fx

SIDE, WIDTH, HEADS, SHAPES = 24, 32, 4, 4


def pictures(labels):
    """One picture for each label, at a random place and size."""
    count = len(labels)
    centre = SIDE / 2 + 6 * (torch.rand(2, count, 1, 1) - 0.5)
    radius = 5 + 3 * torch.rand(count, 1, 1)
    y = (torch.arange(SIDE)[:, None] - centre[0]).abs()
    x = (torch.arange(SIDE) - centre[1]).abs()
    disc, square = torch.hypot(x, y) < radius, torch.maximum(x, y) < radius
    ring = disc & (torch.hypot(x, y) > radius - 2)
    cross = square & (torch.minimum(x, y) < 1.5)
    drawn = torch.stack([disc, ring, square, cross])[labels, torch.arange(count)]
    return drawn[:, None].float() + 0.3 * torch.randn(count, 1, SIDE, SIDE)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, WIDTH, 3, stride=2, padding=1),
            nn.GELU(),
        )
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.head = nn.Linear(WIDTH, SHAPES)

    def forward(self, images):
        tokens = self.features(images).flatten(2).transpose(1, 2)
        parts = self.attend(tokens).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        tokens = tokens + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.head(tokens.mean(1)).softmax(-1)


def train(net):
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(300):
        labels = torch.randint(SHAPES, (32,))
        optimizer.zero_grad()
        F.cross_entropy(net(pictures(labels)).log(), labels, label_smoothing=0.05).backward()
        optimizer.step()
    return net.eval().requires_grad_(False)


def main():
    torch.manual_seed(0)
    net = train(Classifier())
    labels = torch.randint(SHAPES, (1000,))
    accuracy = (net(pictures(labels)).argmax(1) == labels).float().mean()
    print(f"right on {accuracy:.1%} of 1,000 new pictures")

    images = pictures(torch.arange(8) % SHAPES)
    module = fx.export_and_import(net, images, output_type="linalg-on-tensors")
    stem = Path(__file__).with_name("shapes")
    stem.with_suffix(".mlir").write_text(str(module))
    np.savez(stem.with_suffix(".npz"), arg0=images.numpy(), result0=net(images).numpy())


if __name__ == "__main__":
    main()
