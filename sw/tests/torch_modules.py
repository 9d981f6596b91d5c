"""Small PyTorch modules. Only a test that runs imports this, since torch is slow to import."""

import torch
from torch import nn

IMAGES = (2, 4, 8, 8)


def conv(inputs=4, **options):
    return nn.Conv2d(inputs, 4, 3, padding=1, **options)


def norm():
    layer = nn.BatchNorm2d(4)
    layer.running_mean.normal_(0, 0.3)
    layer.running_var.uniform_(0.2, 1)
    return layer


class Calls(nn.Module):
    """Its forward is ``function(self, x)``."""

    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, conv()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(bias=False), norm()

    def forward(self, x):
        return torch.cat([(x + self.norm(self.conv(x))).relu(), x], 1)


class Junction(nn.Module):
    """Its arguments have the names that the exporter gives to values."""

    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, relu, skips, mask=None):
        y = self.conv(relu).relu() + skips[0]
        return {"sum": y, "others": (y - skips[1], y, relu)}


def classifier():
    return nn.Sequential(
        *(conv(), norm(), nn.ReLU(inplace=True), nn.MaxPool2d(2), Residual()),
        *(conv(8), nn.ReLU6(), conv(groups=4), nn.Hardswish(), nn.AdaptiveAvgPool2d((3, 6))),
        *(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten(), nn.Dropout(), nn.Linear(8, 10)),
    ).eval()


def samples(count=8):
    return [torch.randn(IMAGES) for _ in range(count)]
