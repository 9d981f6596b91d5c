"""VGG16 and ResNet-18 as PyTorch modules, from weights that are named as timm's are."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import nn

from gemmate_hw.spec.arithmetic import Array

_CLASSES = 1000
_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
"""The channels of each, and its convolutions."""
_VGG16_DENSE = {"fc6": "pre_logits.fc1", "fc7": "pre_logits.fc2", "fc8": "head.fc"}
"""What timm calls each. It keeps the first two as convolutions."""


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def resnet18(weights: Mapping[str, Array]) -> nn.Module:
    with torch.device("meta"):
        layers = OrderedDict(
            conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(),
            maxpool=nn.MaxPool2d(3, 2, 1),
        )
        width = 64
        for stage, channels in enumerate((64, 128, 256, 512), 1):
            blocks = BasicBlock(width, channels), BasicBlock(channels, channels)
            layers[f"layer{stage}"], width = nn.Sequential(*blocks), channels
        layers.update(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, _CLASSES)
        )
    return _loaded(nn.Sequential(layers), weights, {})


def vgg16(weights: Mapping[str, Array]) -> nn.Module:
    with torch.device("meta"):
        features, width = nn.Sequential(), 3
        for channels, count in _VGG16_STAGES:
            for _ in range(count):
                features.extend([nn.Conv2d(width, channels, 3, padding=1), nn.ReLU()])
                width = channels
            features.append(nn.MaxPool2d(2))
        layers = OrderedDict(
            features=features,
            flatten=nn.Flatten(),
            fc6=nn.Linear(width * 7 * 7, 4096),
            relu6=nn.ReLU(),
            fc7=nn.Linear(4096, 4096),
            relu7=nn.ReLU(),
            fc8=nn.Linear(4096, _CLASSES),
        )
    return _loaded(nn.Sequential(layers), weights, _VGG16_DENSE)


def _loaded(
    module: nn.Module, weights: Mapping[str, Array], sources: Mapping[str, str]
) -> nn.Module:
    state = {}
    for key, blank in module.state_dict().items():
        layer, _, part = key.rpartition(".")
        array = weights[f"{sources.get(layer, layer)}.{part}"]
        state[key] = torch.from_numpy(array).reshape(blank.shape)
    module.load_state_dict(state, assign=True)
    return module.eval()
