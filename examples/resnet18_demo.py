"""Classify a photo with a pretrained ResNet-18, every layer in simulated RTL, and check the result.

The first run downloads and quantises the model, and builds the simulator. Both are kept.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from rich.console import Console
from rich.progress import Progress

import gemmate
import resnet18_model
from gemmate.cli.image_files import decode
from gemmate.flows.bench import pretrained
from gemmate.flows.bench.float_model import INPUT, OUTPUT
from gemmate.flows.measures import arrays_text
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import Geometry
from onnx_tools import run_onnxruntime

MAX_ERROR_LSB = 10
"""How far a deep network may be from ONNX Runtime. docs/models.md says why it is not 0."""


def classify(config: gemmate.Config, x: Array) -> bool:
    """Run the model on ``x``, print the results, and say whether every check passed."""
    with step(f"Getting {pretrained.RESNET18} in int8"):
        model = resnet18_model.quantized_model()
    with step("Compiling it"):
        program = gemmate.compile(model, config)
    with step("Building the simulator"):
        gemmate.open_device("verilator", config).close()
    results = {}
    for name, title in (("verilator", "the RTL"), ("golden", "the golden device")):
        with (
            step(f"Running {title}") as progress,
            gemmate.open_device(name, config, progress=progress) as device,
        ):
            results[name] = device.run(program, {INPUT: x})
    with step("Running ONNX Runtime"):
        expected = run_onnxruntime(model, x)

    logits = results["verilator"].outputs[OUTPUT]
    print_layers(results["verilator"], config)
    print_classes(logits[0], pretrained.labels(onnx.load(model)))
    golden = results["golden"].outputs[OUTPUT]
    passed = check(logits[0], golden[0], expected[0], program.outputs[OUTPUT].scale)
    if not np.array_equal(logits, golden):
        with step("Finding where they differ"), gemmate.open_device("verilator", config) as device:
            device.run(program, {INPUT: x}, check=True)  # Its error names the instruction.
    return passed


def check(logits: Array, golden: Array, expected: Array, lsb: float) -> bool:
    """Compare the RTL's logits with the golden device's, and with ONNX Runtime's ``expected``."""
    equal = int((logits == golden).sum())
    error = round(float(np.abs(logits - expected).max()) / lsb)
    checks = {
        f"golden device: {equal} of {len(logits)} logits equal, bit for bit": equal == len(logits),
        f"ONNX Runtime: within {error} LSB (the bound is {MAX_ERROR_LSB})": error <= MAX_ERROR_LSB,
    }
    print()
    for text, passed in checks.items():
        print("PASS" if passed else "FAIL", text)
    # Classes that nearly tie may swap within the bound, so this is no check.
    same = logits.argmax() == expected.argmax()
    print(f"ONNX Runtime puts {'the same' if same else 'another'} class first.")
    return all(checks.values())


def print_layers(result: gemmate.Result, config: gemmate.Config) -> None:
    multipliers = Geometry(config).peak_macs
    macs, cycles = sum(layer.macs for layer in result.layers), result.cycles or 0
    rows = [(layer.name, layer.kind, layer.macs, layer.cycles or 0) for layer in result.layers]
    print(f"\n{'Layer':<20} {'Kind':<24} {'MACs':>14} {'Cycles':>12} {'Utilization':>12}")
    for name, kind, work, took in [*rows, ("Whole job", "", macs, cycles)]:
        share = f"{work / (took * multipliers):.1%}" if work and took else "-"
        print(f"{name:<20} {kind:<24} {work:>14,} {took:>12,} {share:>12}")
    print("Layers overlap and MACs count taps on padding, so utilization can pass 100%.")
    print(
        f"\n{cycles:,} simulated cycles on {arrays_text(config)}: "
        f"{cycles / config.clock_mhz / 1000:.1f} ms at {config.clock_mhz:g} MHz, "
        f"with memory {config.memory}."
    )


def print_classes(logits: Array, labels: Sequence[str]) -> None:
    odds = np.exp(logits - logits.max())
    print("\nTop five classes")
    for index in np.argsort(-logits, kind="stable")[:5]:
        print(f"{odds[index] / odds.sum():7.1%}  {labels[index]}")


@contextmanager
def step(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal, which ``(done, total)`` moves, and then how long the step took."""
    console, start = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
    print(f"{title}: {time.monotonic() - start:.1f} s", file=sys.stderr)


def read_photo(path: Path | None) -> Array:
    if path is None:
        return pretrained.photo()
    try:
        return pretrained.prepare(decode(path))
    except (OSError, gemmate.GemmateError) as error:
        sys.exit(f"error: cannot read the photo {path}: {error}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help=f"default: {pretrained.PHOTO_CREDIT}")
    parser.add_argument("--config", default="ultra96", help="a preset or a TOML file")
    options = parser.parse_args(arguments)
    try:
        config, x = gemmate.Config.load(options.config), read_photo(options.photo)
        print(f"Photo: {options.photo or pretrained.PHOTO_CREDIT}", flush=True)
        if not classify(config, x):
            sys.exit("error: a check failed")
    except (gemmate.GemmateError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


if __name__ == "__main__":
    main()
