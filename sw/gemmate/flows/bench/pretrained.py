"""Microsoft's pretrained ResNets (Apache-2.0) from Hugging Face, and scikit-image's photos."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from PIL import Image

from gemmate.flows import imagenet
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from . import float_networks
from .float_model import INPUT
from .networks import RESNET18_STAGES, RESNET50_STAGES, SIDE

RESNET18, RESNET50 = "microsoft/resnet-18", "microsoft/resnet-50"
PHOTO = "chelsea"
PHOTO_CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image"
CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "camera", "brick", "grass", "gravel")

_STAGES = {RESNET18: RESNET18_STAGES, RESNET50: RESNET50_STAGES}
_RESIZED = 256
_NORM_EPSILON = 1e-5


class UnavailableError(GemmateError):
    """The weights cannot be had here."""


def resnet(repository: str) -> onnx.ModelProto:
    """The float model, with its :func:`labels`."""
    arrays = tensors(repository)
    settings = _fetch(repository, "config.json", lambda path: json.loads(path.read_bytes()))
    model = float_networks.resnet(_STAGES[repository], partial(_weights, arrays))
    onnx.helper.set_model_props(model, {"labels": json.dumps(settings["id2label"])})
    return model


def tensors(repository: str) -> Mapping[str, Array]:
    """A model's weights, by name."""
    return _fetch(repository, "model.safetensors", _optional("safetensors.numpy").load_file)


def labels(model: onnx.ModelProto) -> list[str]:
    """The name of each class."""
    names = json.loads({item.key: item.value for item in model.metadata_props}["labels"])
    return [names[str(index)] for index in range(len(names))]


def calibration() -> list[dict[str, Array]]:
    return [{INPUT: photo(name)} for name in CALIBRATION_PHOTOS]


def photo(name: str = PHOTO) -> Array:
    """One of scikit-image's photos as a model's input. Of a stereo pair, the left."""
    pixels = getattr(_optional("skimage.data"), name)()
    return prepare(Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels))


def prepare(image: Image.Image) -> Array:
    """A picture as a model's input: over white, resized, cropped and normalised."""
    image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    side = min(image.size) * SIDE / _RESIZED
    left, top = (image.width - side) / 2, (image.height - side) / 2
    box = (left, top, left + side, top + side)
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
    normalised: Array = (pixels / 255 - imagenet.MEAN) / imagenet.STD
    return normalised.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def _weights(tensors: Mapping[str, Array], layer: str) -> tuple[Array, Array]:
    """Of the layer that torchvision names so, with its batch normalisation folded in."""
    if layer == "fc":
        return tensors["classifier.1.weight"], tensors["classifier.1.bias"]
    source = "resnet.embedder.embedder"
    if found := re.fullmatch(r"layer(\d)\.(\d)\.(?:conv(\d)|downsample)", layer):
        stage, block, conv = found.groups()
        part = f"layer.{int(conv) - 1}" if conv else "shortcut"
        source = f"resnet.encoder.stages.{int(stage) - 1}.layers.{block}.{part}"
    gain, bias, mean, variance = (
        tensors[f"{source}.normalization.{key}"]
        for key in ("weight", "bias", "running_mean", "running_var")
    )
    factor = gain / np.sqrt(variance + _NORM_EPSILON)
    kernel = tensors[f"{source}.convolution.weight"]
    return kernel * factor[:, None, None, None], bias - mean * factor


def _fetch(repository: str, name: str, parse: Callable[[Path], Any]) -> Any:
    download = _optional("huggingface_hub").hf_hub_download
    try:
        path = Path(download(repository, name))
    except Exception as error:  # Its HTTP clients raise many kinds.
        raise UnavailableError(f"cannot download {name} of {repository}: {error}") from None
    try:
        return parse(path)
    except Exception as error:  # And safetensors has its own.
        raise GemmateError(f"cannot read {path}: {error}; delete it to download it again") from None


def _optional(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UnavailableError(
            f"pretrained models need {module.partition('.')[0]}, which is not installed; "
            "run `pip install huggingface_hub safetensors scikit-image`"
        ) from None
