"""A run's files: arrays or an image in, arrays out."""

from __future__ import annotations

import io
import math
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gemmate.graph.ports import UINT8_OFFSET, Port, inputs_to_device
from gemmate.program.files import write_atomically
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_IMAGE_MODES = {1: "L", 3: "RGB"}
_MAX_HEADER_BYTES = 1 << 16
_MAX_ITEM_BYTES = 16


def read_inputs(path: Path, ports: Mapping[str, Port]) -> dict[str, Array]:
    """The inputs in a ``.npy``, a ``.npz`` or an image, checked against the model's."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".npz":
            inputs = _read_npz(path, ports)
        elif len(ports) != 1:
            raise GemmateError(f"the model has the inputs {list(ports)}; give them in a .npz")
        else:
            [(name, port)] = ports.items()
            inputs = {name: _read_npy(path) if suffix == ".npy" else _read_image(path, port)}
        inputs_to_device(ports, inputs)
    except GemmateError as error:
        raise GemmateError(f"{path}: {error}") from None
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Write a ``.npz``. ``numpy.savez`` would fail on an output named ``file``."""
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_atomically(path, contents.getvalue())


def _read_npy(path: Path) -> Array:
    try:
        return np.lib.format.open_memmap(path, "r")  # Its shape is checked before it is read.
    except OSError:
        raise
    except Exception as error:  # numpy's header parser raises many kinds.
        raise GemmateError(f"not a readable .npy file: {error}") from None


def _read_npz(path: Path, ports: Mapping[str, Port]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if missing := [name for name in ports if name not in members]:
                raise GemmateError(f"no array for the inputs {missing}; it holds {list(members)}")
            inputs = {}
            for name, port in ports.items():
                size_bytes = members[name].file_size
                if size_bytes > _MAX_HEADER_BYTES + _MAX_ITEM_BYTES * math.prod(port.shape):
                    raise GemmateError(
                        f"input {name!r} has {size_bytes:,} bytes; expected {list(port.shape)}"
                    )
                with archive.open(members[name]) as member:
                    inputs[name] = np.lib.format.read_array(member, allow_pickle=False)
            return inputs
    except (GemmateError, OSError):
        raise
    except Exception as error:  # So do zipfile and its decompressors.
        raise GemmateError(f"not a readable .npz file: {error}") from None


def _read_image(path: Path, port: Port) -> Array:
    shape = port.shape
    if len(shape) != 4 or shape[0] != 1 or not {shape[1], shape[3]} & _IMAGE_MODES.keys():
        raise GemmateError(
            f"input {port.name!r} has shape {list(shape)}, which is not one image of 1 or 3 "
            "channels; give a .npy or .npz"
        )
    channels_first = shape[1] in _IMAGE_MODES
    channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
    image = ImageOps.fit(_decode(path, _IMAGE_MODES[channels]), (width, height))
    values = np.asarray(image).reshape(1, height, width, channels)
    if port.dtype.kind == "f":
        mean, std = (x if channels == 3 else x.mean() for x in (_IMAGENET_MEAN, _IMAGENET_STD))
        values = (values.astype(np.float32) / 255 - mean) / std
    elif port.dtype == np.int8:
        values = values.astype(np.int16) - UINT8_OFFSET
    return (values.transpose(0, 3, 1, 2) if channels_first else values).astype(port.dtype)


def _decode(path: Path, mode: str) -> Image.Image:
    """The picture, upright, in one of Pillow's 8-bit modes."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image = ImageOps.exif_transpose(Image.open(file))
            if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert(mode)
        except Image.UnidentifiedImageError:
            raise GemmateError("neither a .npy, a .npz nor an image in a known format") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise GemmateError(f"not a readable image: {error}") from None
