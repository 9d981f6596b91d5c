"""A pretrained ResNet-18 as a quantised ONNX model. Run this file to build it and print its path.

The weights are microsoft/resnet-18 (Apache-2.0). The photos ship with scikit-image.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import onnx
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from onnx_tools import INPUT, Array, FloatModel, quantize

REPOSITORY = "microsoft/resnet-18"
MODEL_PATH = Path(__file__).resolve().parents[1] / "build" / "resnet18.onnx"

_CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "camera", "brick", "grass", "gravel")
_RESIZED, _CROPPED = 256, 224
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STAGES, _BLOCKS = 4, 2
_NORM_EPSILON = 1e-5


def photo(name: str) -> Array:
    """One of scikit-image's photos as the model's input."""
    return prepare(Image.fromarray(getattr(skimage.data, name)()))


def prepare(image: Image.Image) -> Array:
    """A picture as the model's input: upright, resized, cropped and normalised."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip it to white.
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    side = min(image.size) * _CROPPED / _RESIZED
    left, top = (image.width - side) / 2, (image.height - side) / 2
    box = (left, top, left + side, top + side)
    pixels = np.asarray(image.resize((_CROPPED, _CROPPED), Image.Resampling.BICUBIC, box))
    normalised: Array = (pixels / 255 - _MEAN) / _DEVIATION
    return normalised.transpose(2, 0, 1)[None].astype(np.float32, order="C")


def labels() -> list[str]:
    """The name of each ImageNet class."""
    metadata = {item.key: item.value for item in onnx.load(quantized_model()).metadata_props}
    names: dict[str, str] = json.loads(metadata["labels"])
    return [names[str(index)] for index in range(len(names))]


def quantized_model() -> Path:
    """The model's file. The first call downloads the weights and quantises them."""
    if not MODEL_PATH.exists():
        samples = [photo(name) for name in _CALIBRATION_PHOTOS]
        quantize(float_model(), samples, MODEL_PATH)
    return MODEL_PATH


def float_model() -> onnx.ModelProto:
    """The network with each batch normalisation folded in, and its labels as metadata."""
    weights = load_file(_download("model.safetensors"))
    settings = json.loads(_download("config.json").read_bytes())
    net = FloatModel()
    node, constant = net.node, net.constant

    def conv(name: str, source: str, x: str, stride: int) -> str:
        kernel = weights[f"{source}.convolution.weight"]
        gain, bias, mean, variance = (
            weights[f"{source}.normalization.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        factor = gain / np.sqrt(variance + _NORM_EPSILON)
        w = constant(f"{name}.weight", kernel * factor[:, None, None, None])
        b = constant(f"{name}.bias", bias - mean * factor)
        return node("Conv", name, x, w, b, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    x = node("Relu", "relu", conv("conv1", "resnet.embedder.embedder", INPUT, 2))
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block in np.ndindex(_STAGES, _BLOCKS):
        name, source = f"layer{stage + 1}.{block}", f"resnet.encoder.stages.{stage}.layers.{block}"
        stride = 2 if stage and not block else 1
        y = node("Relu", f"{name}.relu1", conv(f"{name}.conv1", f"{source}.layer.0", x, stride))
        y = conv(f"{name}.conv2", f"{source}.layer.1", y, 1)
        if stride > 1:
            x = conv(f"{name}.shortcut", f"{source}.shortcut", x, stride)
        x = node("Relu", f"{name}.relu2", node("Add", f"{name}.add", y, x))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "avgpool", x))
    dense = [constant(f"fc.{key}", weights[f"classifier.1.{key}"]) for key in ("weight", "bias")]
    node("Gemm", "fc", x, *dense, transB=1)

    model = net.finish([1, 3, _CROPPED, _CROPPED], [1, len(settings["id2label"])])
    onnx.helper.set_model_props(model, {"labels": json.dumps(settings["id2label"])})
    return model


def _download(name: str) -> Path:
    try:
        return Path(hf_hub_download(REPOSITORY, name))
    except Exception as error:  # Its HTTP clients raise many kinds.
        raise ConnectionError(f"cannot download {name} of {REPOSITORY}: {error}") from error


if __name__ == "__main__":
    print(quantized_model())
