"""The benchmarks' networks, with seeded random weights. Each takes an RGB image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemmate.graph.model import Graph

from .random_layers import INPUT, RandomLayers

_COLOURS = 3


@dataclass(frozen=True)
class Stem:
    """A convolution, ``extra`` 3x3 ones, and a max pooling with the kernel ``pool`` unless 0."""

    channels: int = 64
    kernel: int = 7
    stride: int = 2
    extra: int = 0
    pool: int = 3


@dataclass(frozen=True)
class Stage:
    """Residual blocks that give ``channels``. Only the first has the stride.

    A block is two convolutions; or, with a ``bottleneck``, one of that many channels between two
    1x1s. A shortcut that changes the shape is a 1x1 convolution.
    """

    channels: int
    blocks: int
    stride: int = 2
    bottleneck: int = 0
    kernel: int = 3


def residual_network(
    side: int, stem: Stem, stages: Sequence[Stage], *, classes: int = 1000, seed: int = 0
) -> Graph:
    """The stem, the stages, a global average and a dense layer, named as in torchvision."""
    net = RandomLayers(side, _COLOURS, seed)
    x = net.conv("conv1", INPUT, stem.channels, stem.kernel, stem.stride)
    for number in range(stem.extra):
        x = net.conv(f"conv{number + 2}", x, stem.channels, 3)
    if stem.pool:
        x = net.max_pool("maxpool", x, stem.pool)
    for number, stage in enumerate(stages, 1):
        for block in range(stage.blocks):
            x = _block(net, f"layer{number}.{block}", x, stage, 1 if block else stage.stride)
    net.dense("fc", net.global_average("avgpool", x), classes, relu=False)
    return net.graph()


def resnet18(depth: int = 1) -> Graph:
    """With ``depth`` times the blocks in each stage."""
    stages = [Stage(64 << n, 2 * depth, 2 if n else 1) for n in range(4)]
    return residual_network(224, Stem(), stages)


def resnet50() -> Graph:
    """With each stride on a 3x3 convolution, as in torchvision."""
    stages = [
        Stage(256 << n, blocks, 2 if n else 1, bottleneck=64 << n)
        for n, blocks in enumerate((3, 4, 6, 3))
    ]
    return residual_network(224, Stem(), stages)


def vgg16() -> Graph:
    net, x = RandomLayers(224, _COLOURS), INPUT
    for stage, (channels, convs) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), 1):
        for number in range(convs):
            x = net.conv(f"conv{stage}_{number + 1}", x, channels, 3)
        x = net.max_pool(f"pool{stage}", x, 2)
    net.dense("fc8", net.dense("fc7", net.dense("fc6", x, 4096), 4096), 1000, relu=False)
    return net.graph()


def _block(net: RandomLayers, name: str, x: str, stage: Stage, stride: int) -> str:
    if stage.bottleneck:
        y = net.conv(f"{name}.conv1", x, stage.bottleneck, 1)
        y = net.conv(f"{name}.conv2", y, stage.bottleneck, stage.kernel, stride)
        y = net.conv(f"{name}.conv3", y, stage.channels, 1, relu=False)
    else:
        y = net.conv(f"{name}.conv1", x, stage.channels, stage.kernel, stride)
        y = net.conv(f"{name}.conv2", y, stage.channels, stage.kernel, relu=False)
    if net.shape(x) != net.shape(y):
        x = net.conv(f"{name}.downsample", x, stage.channels, 1, stride, relu=False)
    return net.add(f"{name}.add", y, x)
