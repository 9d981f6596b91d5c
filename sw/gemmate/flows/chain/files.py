"""A chain's files: its two programs, its memory image, and its description as JSON and as C."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gemmate.compiler.pipeline import Pipeline, Timed
from gemmate.flows.bundle import text
from gemmate.flows.bundle.ends import End, ends_of
from gemmate.graph.host import Step
from gemmate.program.files import write_atomically
from gemmate.program.program import image_of

from .memory import HALVES, Placed, split_address

IMAGE, JSON, HEADER = "memory.bin", "chain.json", "chain.h"
PROGRAMS = tuple(f"{half}.gmx" for half in HALVES)
FILES = (*PROGRAMS, IMAGE, JSON, HEADER)


def describe(pipeline: Pipeline, placed: Placed) -> dict[str, Any]:
    """All that a host needs to run it, and what is predicted. Each list has an item a slot."""
    whole, site, slots = image_of(pipeline.whole.program), placed.site, placed.slots
    ends = ends_of(whole, [0] * len(whole.regions))
    first, second = (image_of(half.program) for half in (pipeline.first, pipeline.second))
    interval = pipeline.interval_microseconds

    def half(index: int, timed: Timed) -> dict[str, Any]:
        return {
            "fingerprint": image_of(timed.program).fingerprint,
            "job_high": split_address(slots[0].descriptors[index])[0],
            "jobs": [split_address(slot.descriptors[index])[1] for slot in slots],
            "predicted_cycles": timed.prediction.cycles,
        }

    def port(end: End) -> dict[str, Any]:
        return {
            "name": end.name,
            "dtype": end.dtype,
            "shape": list(end.shape),
            "device_dtype": end.port.device_dtype.name,
            "device_shape": list(end.port.device_shape),
            "loops": list(map(list, end.loops)),
            "scale": end.scale,
            "zero_point": end.zero_point,
            "halves_away": end.away,
            "size_bytes": end.size_bytes,
            "addresses": [slot.tensors[end.port.name] for slot in slots],
        }

    return {
        "base": site.base,
        "image_bytes": len(placed.image),
        "memory_bytes": placed.size_bytes,
        "second_control": site.second_control,
        "slots": site.slots,
        "busy_addresses": [slot.busy_address for slot in slots],
        "first": half(0, pipeline.first),
        "second": half(1, pipeline.second),
        "inputs": list(map(port, ends.inputs)),
        "outputs": list(map(port, ends.outputs)),
        "host_before": _steps(ends.before),
        "host_after": _steps(ends.after),
        "cut_after": pipeline.after,
        "crossing": {
            name: list(x.device_shape)
            for name, x in first.ports("output").items()
            if name in second.ports("input")
        },
        "predicted_uncut_cycles": pipeline.whole.prediction.cycles,
        "predicted_interval_cycles": round(interval * first.config.clock_mhz),
        "predicted_interval_ms": interval / 1000,
    }


def write(folder: Path, pipeline: Pipeline, placed: Placed, description: dict[str, Any]) -> None:
    """None of ``FILES`` is replaced unless all are."""
    files = {
        IMAGE: placed.image,
        JSON: f"{json.dumps(description, indent=2)}\n".encode(),
        HEADER: "".join(f"{line}\n" for line in _header(description)).encode(),
    }
    with TemporaryDirectory(prefix=".", dir=folder) as drafts:
        for name, half in zip(PROGRAMS, (pipeline.first, pipeline.second), strict=True):
            half.program.save(draft := Path(drafts, name))
            files[name] = draft.read_bytes()
    write_atomically({folder / name: files[name] for name in FILES})


def _steps(steps: Iterable[Step]) -> list[str]:
    return [
        f"{text.quoted(x.output)} = {text.operation(x.op)}({', '.join(map(text.quoted, x.inputs))})"
        for x in steps
    ]


def _header(facts: dict[str, Any]) -> Iterator[str]:
    yield f"/* Written by `gemmate chain`, with the keys of {JSON}. A list has an item a slot. */"
    yield from ("", "#ifndef GEMMATE_CHAIN_H", "#define GEMMATE_CHAIN_H", "")
    keys = "base", "image_bytes", "memory_bytes", "second_control", "slots", "busy_addresses"
    yield from _defines("", facts, keys)
    for half in HALVES:
        yield ""
        yield from _defines(f"{half}_", facts[half], ("fingerprint", "job_high", "jobs"))
    for side in ("input", "output"):
        for number, port in enumerate(facts[f"{side}s"]):
            yield ""
            yield f"/* {text.quoted(port['name'])}: {port['dtype']} {port['shape']}."
            yield f"   The device holds {port['device_dtype']} {port['device_shape']}. */"
            keys_of_port = "addresses", "size_bytes", "loops", "scale", "zero_point", "halves_away"
            yield from _defines(f"{side}{number}_", port, keys_of_port)
    for when in ("before", "after"):
        if steps := facts[f"host_{when}"]:
            yield ""
            yield f"/* {when.capitalize()} a frame, these steps of the model are LEFT TO YOU:"
            yield from (f"     {step}" for step in steps)
            yield "*/"
    yield from ("", "#endif")


def _defines(prefix: str, facts: dict[str, Any], keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        in_hex = key.endswith(("base", "control", "addresses", "fingerprint", "jobs"))
        yield f"#define GEMMATE_CHAIN_{(prefix + key).upper()} {_literal(facts[key], in_hex)}"


def _literal(value: Any, in_hex: bool) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(_literal(item, in_hex) for item in value) + "}"
    if isinstance(value, float):
        return text.float32(value)
    return f"0x{value:08X}u" if in_hex else f"({value})" if value < 0 else f"{value:d}"
