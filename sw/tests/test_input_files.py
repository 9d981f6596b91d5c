import io
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from gemmate.cli.inputs import read_inputs, write_outputs
from gemmate.graph.ports import Port
from gemmate_hw.spec.errors import GemmateError

RED, BLUE = (255, 0, 0), (0, 0, 255)


def ports(shape, dtype, names="x"):
    return {name: Port.plain(name, shape, dtype) for name in names}


def read_image(tmp_path, image, shape, dtype, **options):
    image.save(tmp_path / "picture.png", **options)
    return read_inputs(tmp_path / "picture.png", ports(shape, dtype))["x"]


def test_an_image_is_cropped_to_its_centre_and_normalised(tmp_path):
    image = Image.new("RGB", (300, 40), BLUE)
    image.paste(RED, (100, 0, 200, 40))
    values = read_image(tmp_path, image, (1, 3, 8, 10), np.float32)
    expected = np.array([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225])
    np.testing.assert_allclose(
        values, np.broadcast_to(expected[:, None, None], (1, 3, 8, 10)), 1e-5
    )


def test_exif_rotation_is_applied(tmp_path):
    image = Image.new("RGB", (8, 4), BLUE)
    image.paste(RED, (0, 0, 4, 4))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Turn it clockwise: the left goes to the top.
    values = read_image(tmp_path, image, (1, 8, 4, 3), np.uint8, exif=exif)
    assert (values[0, :4] == RED).all() and (values[0, 4:] == BLUE).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "colour"), [("L", 200), ("RGBA", (200, 200, 200, 255)), ("I;16", 200 << 8)]
)
def test_any_mode_serves_an_integer_input(tmp_path, mode, colour, channels):
    values = read_image(tmp_path, Image.new(mode, (9, 9), colour), (1, channels, 4, 4), np.int8)
    assert (values == 200 - 128).all()


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_is_read_quietly(tmp_path):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([*BLUE, *RED])
    assert (read_image(tmp_path, image, (1, 4, 4, 3), "u1", transparency=b"\1\2") == RED).all()


def test_an_array_may_have_either_order_of_bytes_and_axes(tmp_path):
    values = np.arange(6, dtype=">i2").reshape(3, 2).T
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_equal(read_inputs(tmp_path / "x.npy", ports((2, 3), "<i2"))["x"], values)


def test_arrays_come_back_under_any_name(tmp_path):
    names = ["file", "/a/b:0", "allow_pickle", "c.npy"]
    arrays = {name: np.full((2, 3), index, np.int8) for index, name in enumerate(names)}
    write_outputs(tmp_path / "arrays.npz", arrays)
    np.testing.assert_equal(dict(np.load(tmp_path / "arrays.npz")), arrays)
    np.testing.assert_equal(
        read_inputs(tmp_path / "arrays.npz", ports((2, 3), "i1", names)), arrays
    )


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def zipped(contents):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", contents)
    return file.getvalue()


GOOD = np.zeros((1, 1, 4, 4), np.int8)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8))
OPEN_HEADER = saved(np.save, GOOD).replace(b"}", b" ", 1)
BAD_FILES = {
    "shape.npy": (saved(np.save, GOOD[0]), r"has shape \[1, 4, 4\]"),
    "type.npy": (saved(np.save, GOOD.astype(float)), "has type float64"),
    "pickle.npy": (saved(np.save, GOOD.astype(object)), "has type object"),
    "empty.npy": (b"", "not a readable .npy"),
    "header.npy": (OPEN_HEADER, "not a readable .npy"),
    "header.npz": (zipped(OPEN_HEADER), "not a readable .npy"),
    "name.npz": (saved(np.savez, y=GOOD), r"no array for the inputs \['x'\]; it holds \['y'\]"),
    "cut.npz": (saved(np.savez, x=GOOD)[:100], "not a readable .npz"),
    "cut.png": (saved(NOISE.save, "PNG")[:2000], "not a readable image"),
    "lab.tif": (saved(Image.new("LAB", (4, 4)).save, "TIFF"), "not a readable image"),
    "float.tif": (saved(Image.new("F", (4, 4), np.nan).save, "TIFF"), "no fixed range"),
    "deep.pgm": (b"P5 1 1 65535 xx", "no fixed range"),
    "script.eps": (saved(NOISE.save, "EPS"), "nor an image"),
    "notes.txt": (b"hello", "nor an image"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, name):
    contents, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(GemmateError, match=f"{name}: .*{message}"):
        read_inputs(tmp_path / name, ports(GOOD.shape, GOOD.dtype))


def test_a_model_that_takes_no_single_image_says_so(tmp_path):
    NOISE.save(tmp_path / "picture.png")
    with pytest.raises(GemmateError, match="not one image"):
        read_inputs(tmp_path / "picture.png", ports((2, 3, 8, 8), np.float32))
    with pytest.raises(GemmateError, match=r"give them in a \.npz"):
        read_inputs(tmp_path / "x.npy", ports((4,), np.int8, "xy"))
