"""Small models to patch. They are in an importable module so that they can be pickled."""

from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)
        self.first = nn.BatchNorm2d(8)
        self.last = nn.BatchNorm2d(8)
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Identity()
        self.gate = None
        self.project = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))

    def forward(self, x):
        skip = x
        x = self.first(x)
        x = self.drop(x)
        x = self.act(x)
        x = self.last(self.conv(x))
        if self.gate is not None:
            x = self.gate(x)
        if self.project is not None:
            skip = self.project(skip)
        x += skip
        return self.act(x)


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), Residual())


class Tagged(nn.LayerNorm):
    tag = "keeps LayerNorm's forward"


class SkipBlock(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.act = nn.BatchNorm2d(8), activation

    def forward(self, x, skip):
        y = self.norm(x)
        y += skip
        return self.act(y)
