"""The benchmarks' networks, with seeded random weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gemmate.graph.model import Graph
from gemmate.graph.ports import Port

from .random_layers import INPUT, RandomLayers

if TYPE_CHECKING:
    from .float_layers import FloatLayers

SIDE, COLOURS, CLASSES = 224, 3, 1000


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


RESNET18_STAGES = tuple(Stage(64 << n, 2, 2 if n else 1) for n in range(4))
RESNET50_STAGES = tuple(
    Stage(256 << n, blocks, 2 if n else 1, bottleneck=64 << n)
    for n, blocks in enumerate((3, 4, 6, 3))
)


def residual_network(
    side: int, stem: Stem, stages: Sequence[Stage], *, classes: int = CLASSES, seed: int = 0
) -> Graph:
    net = RandomLayers(side, COLOURS, seed)
    residual_layers(net, INPUT, "", stem, stages, classes)
    return net.graph()


def resnet18() -> Graph:
    return residual_network(SIDE, Stem(), RESNET18_STAGES)


def resnet18_ensemble(widenings: Sequence[int]) -> Graph:
    """The sum of several ResNet-18s on one image. Each has that many more channels throughout."""
    net, total = RandomLayers(SIDE, COLOURS), None
    for number, more in enumerate(widenings):
        stages = [replace(stage, channels=stage.channels + more) for stage in RESNET18_STAGES]
        y = residual_layers(net, INPUT, f"net{number}.", Stem(64 + more), stages, CLASSES)
        total = net.add(f"sum{number}", y, total) if total else y
    return net.graph()


def resnet50() -> Graph:
    return residual_network(SIDE, Stem(), RESNET50_STAGES)


def vgg16(side: int = SIDE) -> Graph:
    net, x = RandomLayers(side, COLOURS), INPUT
    for stage, (channels, convs) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), 1):
        for number in range(convs):
            x = net.conv(f"conv{stage}_{number + 1}", x, channels, 3)
        x = net.max_pool(f"pool{stage}", x, 2)
    net.dense("fc8", net.dense("fc7", net.dense("fc6", x, 4096), 4096), CLASSES, activation=None)
    return net.graph()


def batched(graph: Graph, images: int) -> Graph:
    """One of these networks, for a batch."""

    def ports(single: Mapping[str, Port]) -> dict[str, Port]:
        return {
            name: replace(
                port, shape=(images, *port.shape[1:]), device_shape=(images, *port.device_shape[1:])
            )
            for name, port in single.items()
        }

    tensors = {name: (images, *shape[1:]) for name, shape in graph.tensors.items()}
    nodes = tuple(replace(node, macs=node.macs * images) for node in graph.nodes)
    return Graph(ports(graph.inputs), ports(graph.outputs), tensors, nodes)


def convolution(side: int, channels_in: int, channels_out: int, kernel: int, stride: int) -> Graph:
    net = RandomLayers(side, channels_in)
    net.conv("conv", INPUT, channels_out, kernel, stride, activation=None)
    return net.graph()


def residual_layers(
    net: RandomLayers | FloatLayers,
    x: str,
    prefix: str,
    stem: Stem,
    stages: Sequence[Stage],
    classes: int,
) -> str:
    """The stem, the stages, a global average and a dense layer, named as in torchvision."""
    x = net.conv(f"{prefix}conv1", x, stem.channels, stem.kernel, stem.stride)
    for number in range(stem.extra):
        x = net.conv(f"{prefix}conv{number + 2}", x, stem.channels, 3)
    if stem.pool:
        x = net.max_pool(f"{prefix}maxpool", x, stem.pool)
    for number, stage in enumerate(stages, 1):
        for block in range(stage.blocks):
            x = _block(
                net, f"{prefix}layer{number}.{block}", x, stage, 1 if block else stage.stride
            )
    return net.dense(
        f"{prefix}fc", net.global_average(f"{prefix}avgpool", x), classes, activation=None
    )


def _block(net: RandomLayers | FloatLayers, name: str, x: str, stage: Stage, stride: int) -> str:
    if stage.bottleneck:
        y = net.conv(f"{name}.conv1", x, stage.bottleneck, 1)
        y = net.conv(f"{name}.conv2", y, stage.bottleneck, stage.kernel, stride)
        y = net.conv(f"{name}.conv3", y, stage.channels, 1, activation=None)
    else:
        y = net.conv(f"{name}.conv1", x, stage.channels, stage.kernel, stride)
        y = net.conv(f"{name}.conv2", y, stage.channels, stage.kernel, activation=None)
    if net.shape(x) != net.shape(y):
        x = net.conv(f"{name}.downsample", x, stage.channels, 1, stride, activation=None)
    return net.add(f"{name}.add", y, x)
