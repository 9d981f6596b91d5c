"""The digits model and the demo."""

import json
import re
from dataclasses import replace

import huggingface_hub
import numpy as np
import onnx
import pytest
import skimage.data
from PIL import ExifTags, Image

import digits_data
import gemmate
import resnet18_demo as demo
import resnet18_model
from gemmate.flows.bench import pretrained
from gemmate.flows.bench.float_model import INPUT, OUTPUT, FloatModel
from gemmate.frontends import onnx as frontend
from gemmate.graph import reference
from onnx_tools import run_onnxruntime, save_quantized

CAT = Image.fromarray(skimage.data.chelsea())
LABELS = [f"[red]class {index}" for index in range(10)]


def test_the_digits_model_has_its_stated_accuracy():
    path, (images, labels) = digits_data.MODEL_PATH, digits_data.held_out()
    graph = frontend.read(path).graph
    logits = np.concatenate([reference.run(graph, {INPUT: x[None]})[OUTPUT] for x in images])
    expected = run_onnxruntime(path, images)
    assert round(np.abs(logits - expected).max() / graph.outputs[OUTPUT].scale) <= 4
    assert ((logits.argmax(1) == labels).sum(), len(labels)) == (354, 360)


def whole_job(report):
    """The MACs, cycles and utilization in per cent that the demo printed."""
    row = re.search(r"Whole job +([\d,]+) +([\d,]+) +([\d.]+)%", report)
    return [float(cell.replace(",", "")) for cell in row.groups()]


def test_resnet18_sees_a_cat_in_rtl(capsys):
    try:
        resnet18_model.quantized_model()
    except pretrained.UnavailableError as error:
        pytest.skip(str(error))
    demo.main(["--config", "ultra96"])
    text = capsys.readouterr().out
    best = re.search(r"Top five classes\n.*%  (.*)\n.*%  (.*)\n", text).groups()
    assert set(best) == {"Egyptian cat", "tiger cat"}  # In float, half an output step apart.
    assert "the same class first" in text
    macs, cycles, _ = whole_job(text)
    assert macs == 1_814_073_344
    assert cycles <= 8_300_000


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Has the demo run a model of two layers, which needs no download."""
    net, rng, path = FloatModel(), np.random.default_rng(0), tmp_path / "stand-in.onnx"
    kernel = net.constant("kernel", rng.normal(0, 0.3, (4, 3, 2, 2)))
    x = net.node("Flatten", "flatten", net.node("Conv", "conv", INPUT, kernel, strides=[64, 64]))
    net.node("Gemm", "fc", x, net.constant("matrix", rng.normal(0, 0.3, (64, len(LABELS)))))
    model = net.finish([1, 3, 224, 224], [1, len(LABELS)])
    onnx.helper.set_model_props(model, {"labels": json.dumps(dict(enumerate(LABELS)))})
    save_quantized(model, [{INPUT: pretrained.prepare(CAT)}], path)
    monkeypatch.setattr(resnet18_model, "MODEL_PATH", path)
    return path


def test_the_demo_reports_a_run(stand_in, capsys):
    demo.main(["--config", "tiny"])
    text = capsys.readouterr().out
    best = run_onnxruntime(stand_in, pretrained.prepare(CAT)).argmax()
    assert re.findall(r"%  (.*class \d)", text)[0] == LABELS[best]
    assert "CC0" in text
    assert text.count("PASS") == 2
    macs, cycles, percent = whole_job(text)
    assert macs == 64 * 12 + 64 * 10
    assert percent == pytest.approx(100 * macs / (cycles * 16), abs=0.05)


@pytest.mark.parametrize("judge", ["golden device", "ONNX Runtime"])
def test_the_demo_fails_when_a_judge_disagrees(stand_in, monkeypatch, capsys, judge):
    run, lsb = gemmate.Device.run, frontend.read(stand_in).graph.outputs[OUTPUT].scale

    def off_on_golden(*arguments, **options):
        result = run(*arguments, **options)
        if result.cycles is not None:
            return result
        return replace(result, outputs={OUTPUT: result.outputs[OUTPUT] + lsb * np.eye(1, 10)})

    if judge == "golden device":
        monkeypatch.setattr(gemmate.Device, "run", off_on_golden)
    else:
        monkeypatch.setattr(demo, "run_onnxruntime", lambda *a: run_onnxruntime(*a) + 12 * lsb)
    with pytest.raises(SystemExit, match="a check failed"):
        demo.main(["--config", "tiny"])
    assert re.findall("FAIL (.*?):", capsys.readouterr().out) == [judge]


def test_the_demo_names_a_failed_download(tmp_path, monkeypatch):
    def offline(*_):
        raise RuntimeError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(resnet18_model, "MODEL_PATH", tmp_path / "resnet18.onnx")
    with pytest.raises(SystemExit, match=r"cannot download .*resnet-18: no route"):
        demo.main([])
    assert not list(tmp_path.iterdir())


def test_the_demo_names_a_bad_config_or_photo(tmp_path):
    with pytest.raises(SystemExit, match="config ultra69"):
        demo.main(["--config", "ultra69"])
    CAT.save(tmp_path / "cat.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cat.jpg").read_bytes()[:5000])
    (tmp_path / "text.jpg").write_text("a cat")
    for name in ("cut.jpg", "text.jpg", "absent.jpg"):
        with pytest.raises(SystemExit, match=f"cannot read the photo .*{name}"):
            demo.main([str(tmp_path / name)])


def test_photos_as_cameras_and_editors_save_them(tmp_path):
    def read(image, name="photo.png", **options):
        image.save(tmp_path / name, **options)
        return demo.read_photo(tmp_path / name)

    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    grey = CAT.convert("L")
    for found, expected in (
        (read(CAT.transpose(Image.Transpose.ROTATE_90), exif=sideways), CAT),
        (read(CAT.convert("RGBA")), CAT),
        (read(CAT.convert("CMYK"), "photo.tif"), CAT),
        (read(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey),
        (read(Image.new("RGBA", (1, 1))), Image.new("RGB", (9, 9), "white")),
    ):
        np.testing.assert_array_equal(found, pretrained.prepare(expected))
