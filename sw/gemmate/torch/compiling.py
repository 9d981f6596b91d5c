"""Checks a module and its samples, and takes them through ``gemmate.compile``."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from gemmate.api import programs
from gemmate.api.arguments import PathLike, as_config
from gemmate.api.backends import check_device_name, check_hardware
from gemmate.api.device import Device
from gemmate.frontends.torch.export import export
from gemmate.frontends.torch.tensors import Tensors, about, bind_sample, tensors_of
from gemmate.graph.ports import Port
from gemmate.graph.rules import check_size
from gemmate.tools.disk import scratch_folder
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, check_keys

from .batches import Batches, why_fixed
from .module import CompiledModule, Runner

_OPTIONS = [
    name
    for name, parameter in inspect.signature(programs.compile).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
    and name not in ("shapes", "constants", "calibration")
]


def compile_module(
    module: torch.nn.Module,
    example_inputs: Any,
    config: Config | PathLike,
    calibration: Iterable[Any] | None,
    device: str | Device,
    options: Mapping[str, Any],
) -> CompiledModule:
    """The arguments are those of ``gemmate.torch.compile``."""
    if not isinstance(module, torch.nn.Module):
        raise GemmateError(f"module is a {type(module).__name__}; it must be a torch.nn.Module")
    check_keys(options, _OPTIONS)
    config = as_config(config)
    if isinstance(device, Device):
        check_hardware(config, device.config, "the module")
    else:
        check_device_name(device)
    name, forward = type(module).__name__, inspect.signature(module.forward)
    with about(f"module {name}"), scratch_folder() as folder:
        _check_module(module)
        with about("example_inputs"):
            example = bind_sample(forward, example_inputs)
            batches = Batches(_ports(tensors_of(example)), None)
        samples = _samples(calibration, forward, batches)
        if (first := next(samples, None)) is None:
            raise GemmateError("the calibration data is empty; it needs at least one sample")
        outputs = export(module, example, path := folder / "model.onnx")
        batches = replace(batches, fixed_because=why_fixed(module, example, first[1]))

        def feeds() -> Iterator[Mapping[str, Any]]:
            for number, sample in chain([first], samples):
                with about(f"calibration sample {number}"):
                    size = batches.other_size(sample)
                yield from batches.cut(sample, size)

        try:
            program = programs.compile(path, config, calibration=feeds(), **options)
        except GemmateError as error:
            raise GemmateError(str(error).removeprefix(f"model {path}: ")) from None
    return CompiledModule(name, forward, batches, outputs, Runner(program, device))


def _check_module(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        what = f"its submodule {path!r}" if path else "it"
        if isinstance(part, CompiledModule):
            raise GemmateError(f"{what} is compiled already; compile the float module instead")
        if part.training:
            raise GemmateError(
                f"{what} is in training mode, but the accelerator only infers; call .eval() first"
            )
    for name, x in chain(module.named_parameters(), module.named_buffers()):
        if x.device.type != "cpu":
            raise GemmateError(
                f"{name!r} is on the device {str(x.device)!r}; it must be on the CPU"
            )
        if x.is_floating_point() and x.dtype != torch.float32:
            raise GemmateError(f"{name!r} has type {x.dtype}; call .float() first")


def _ports(example: Tensors) -> dict[str, Port]:
    if not example:
        raise GemmateError("there is no tensor among them")
    for name, x in example.items():
        check_size(f"input {name!r}", x.shape)
        if x.is_floating_point() and x.dtype != torch.float32:
            raise GemmateError(f"input {name!r} has type {x.dtype}; floats must be float32")
    return {
        name: Port.plain(name, x.shape, x.numpy(force=True).dtype) for name, x in example.items()
    }


def _samples(
    calibration: Iterable[Any] | None, forward: inspect.Signature, batches: Batches
) -> Iterator[tuple[int, Tensors]]:
    """Those that are not empty, with their numbers. One tensor is one sample: a batch."""
    if isinstance(calibration, Mapping | str | bytes) or not isinstance(calibration, Iterable):
        given = "missing" if calibration is None else f"a {type(calibration).__name__}"
        raise GemmateError(
            f"calibration is {given}; quantising needs an iterable of real inputs, "
            "each like example_inputs"
        )
    if isinstance(calibration, list):  # A hook that filled it goes on while the module is traced.
        calibration = calibration.copy()
    for number, sample in enumerate([calibration] if torch.is_tensor(calibration) else calibration):
        with about(f"calibration sample {number}"), torch.no_grad():
            tensors = tensors_of(bind_sample(forward, sample))
            batches.other_size(tensors)
        if all(x.numel() for x in tensors.values()):
            yield number, tensors
