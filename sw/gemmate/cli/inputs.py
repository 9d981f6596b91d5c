"""A run's files: arrays or an image in, arrays out."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from gemmate.graph.ports import UINT8_OFFSET, Port, inputs_to_device
from gemmate.graph.rules import MAX_TENSOR_ITEMS, check_size
from gemmate.program.files import write_atomically
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError, brief

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_IMAGE_MODES = {1: "L", 3: "RGB"}
_MAX_HEADER_BYTES = 1 << 16
_NPZ_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Those that numpy writes. With any other, zipfile puts no bound on what one read unpacks."""

Image.MAX_IMAGE_PIXELS = MAX_TENSOR_ITEMS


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
            with path.open("rb") as file:
                inputs = {name: (_read_npy if suffix == ".npy" else _read_image)(file, port)}
        inputs_to_device(ports, inputs)
    except GemmateError as error:
        raise GemmateError(f"{path}: {error}") from None
    except OSError as error:
        raise GemmateError(f"{path}: {error.strerror}") from None
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Write a ``.npz``. ``numpy.savez`` would fail on an output named ``file``."""
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_atomically({path: contents.getvalue()})


def _read_npy(file: IO[bytes], port: Port) -> Array:
    """Nothing is allocated or unpacked until the header has the port's shape and type."""
    npy = np.lib.format
    with _parsing(".npy file"):
        start = io.BytesIO(file.read(_MAX_HEADER_BYTES))
        old = npy.read_magic(start) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(start)
        port.check_input(shape, dtype)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _read_npz(path: Path, ports: Mapping[str, Port]) -> dict[str, Array]:
    with path.open("rb") as file, _parsing(".npz file"), zipfile.ZipFile(file) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if missing := [name for name in ports if name not in members]:
            raise GemmateError(f"no array for the inputs {missing}; it holds {brief([*members])}")
        inputs = {}
        for name, port in ports.items():
            if members[name].compress_type not in _NPZ_METHODS:
                raise GemmateError(f"{name!r} is compressed in a way that numpy does not write")
            with archive.open(members[name]) as member:
                inputs[name] = _read_npy(member, port)
                if member.read(1):  # Reaching the end also checks the CRC.
                    raise GemmateError(f"corrupt: {name!r} is longer than its header says")
        return inputs


def _read_image(file: IO[bytes], port: Port) -> Array:
    shape = port.shape
    if len(shape) != 4 or shape[0] != 1 or not {shape[1], shape[3]} & _IMAGE_MODES.keys():
        raise GemmateError(
            f"input {port.name!r} has shape {list(shape)}, which is not one image of 1 or 3 "
            "channels; give a .npy or .npz"
        )
    check_size(f"input {port.name!r}", shape)
    channels_first = shape[1] in _IMAGE_MODES
    channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
    image = ImageOps.fit(_decode(file, _IMAGE_MODES[channels]), (width, height))
    values = np.asarray(image).reshape(1, height, width, channels)
    if port.dtype.kind == "f":
        mean, std = (x if channels == 3 else x.mean() for x in (_IMAGENET_MEAN, _IMAGENET_STD))
        values = (values.astype(np.float32) / 255 - mean) / std
    elif port.dtype == np.int8:
        values = values.astype(np.int16) - UINT8_OFFSET
    return (values.transpose(0, 3, 1, 2) if channels_first else values).astype(port.dtype)


def _decode(file: IO[bytes], mode: str) -> Image.Image:
    """The picture, upright, in one of Pillow's 8-bit modes."""
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # That is a program for Ghostscript.
    with _parsing("image"):
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            image: Image.Image = Image.open(file, formats=formats)
            ImageOps.exif_transpose(image, in_place=True)
        except Image.UnidentifiedImageError:
            raise GemmateError("neither a .npy, a .npz nor an image in a known format") from None
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise GemmateError(f"too large; the limit is {MAX_TENSOR_ITEMS:,} pixels") from None
        if image.mode in ("I", "F"):
            raise GemmateError("its pixels are 32-bit numbers, with no fixed range; give a .npy")
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert(mode)


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    """One message for a damaged file, on which numpy, zipfile and Pillow raise many kinds."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (GemmateError, MemoryError):
        raise
    except Exception as error:
        raise GemmateError(f"not a readable {what}: {error!s:.200}") from None
