"""The module that stands in for a compiled one."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Signature
from typing import Any, NoReturn

import numpy as np
import torch

from gemmate.api.device import Device, open_device
from gemmate.api.result import Result
from gemmate.frontends.torch.export import Outputs
from gemmate.frontends.torch.tensors import bind, tensors_of
from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from .batches import Batches


class Runner:
    """A program and its device. One that is given by name is opened for the first job."""

    def __init__(self, program: Program, device: str | Device) -> None:
        self.program = program
        self._device: str | Device | None = device
        self._owns_device = isinstance(device, str)

    def run(self, inputs: Mapping[str, Array]) -> Result:
        if self._device is None:
            raise GemmateError("the compiled module is closed")
        if isinstance(self._device, str):
            self._device = open_device(self._device, self.program.config)
        return self._device.run(self.program, inputs)

    def close(self) -> None:
        device, self._device = self._device, None
        if self._owns_device and isinstance(device, Device):
            device.close()


class CompiledModule(torch.nn.Module):
    """Takes and returns what the float module does. Get one from ``gemmate.torch.compile``."""

    def __init__(
        self, name: str, forward: Signature, batches: Batches, outputs: Outputs, runner: Runner
    ) -> None:
        super().__init__()
        self._name, self._signature, self._runner = name, forward, runner
        self._batches, self._outputs = batches, outputs
        self.result: Result | None = None
        """Of the last job."""
        self.eval()

    @property
    def program(self) -> Program:
        """The job, for the example's shapes."""
        return self._runner.program

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            raise GemmateError(
                f"the compiled {self._name} is in training mode, but the accelerator only infers; "
                "call .eval() first"
            )
        tensors = tensors_of(bind(self._signature, args, kwargs))
        size, ports = self._batches.other_size(tensors), self.program.outputs
        jobs = []
        for inputs in self._batches.cut(tensors, size):
            self.result = self._runner.run(inputs)
            jobs.append(self.result.outputs)

        def joined(name: str) -> Array:
            if size is None:
                return np.array(jobs[0][name])
            empty = np.empty((0, *ports[name].shape[1:]), ports[name].dtype)
            return np.concatenate([empty, *(job[name] for job in jobs)])[:size]

        names, structure = self._outputs
        return structure.unflatten([torch.from_numpy(joined(name)) for name in names])

    def close(self) -> None:
        """Release a device that was given by name. Closing it again does nothing."""
        self._runner.close()

    def __enter__(self) -> CompiledModule:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        """Copies of a model share its program and its device."""
        parts = self._name, self._signature, self._batches, self._outputs, self._runner
        return CompiledModule(*parts).train(self.training)

    def __reduce__(self) -> NoReturn:
        raise GemmateError("a compiled module cannot be pickled; save its `program` as a .gmx")

    def extra_repr(self) -> str:
        return self._name
