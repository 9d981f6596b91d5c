"""The module that stands in for a compiled one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy
from inspect import Signature
from threading import Lock
from typing import Any, NoReturn

import numpy as np
import torch

from gemmate.api.device import Device, open_device
from gemmate.api.result import Result
from gemmate.frontends.torch.export import Outputs
from gemmate.frontends.torch.tensors import about, bind, tensors_of
from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from .batches import Batches


class Runner:
    """A program and its device. One that is given by name is opened for the first job."""

    def __init__(self, program: Program, device: str | Device) -> None:
        self.program = program
        self._device: str | Device | None = device
        self._owns_device, self._lock = isinstance(device, str), Lock()

    def run(self, jobs: Iterable[Mapping[str, Array]]) -> list[Result]:
        """They are queued, so that each takes the cores that are free."""
        with self._lock:
            if isinstance(self._device, str):
                self._device = open_device(self._device, self.program.config)
            if (device := self._device) is None:
                raise GemmateError("the compiled module is closed")
        futures = []
        try:
            for inputs in jobs:
                futures.append(device.submit(self.program, inputs))
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self, *, cancel: bool = False) -> None:
        with self._lock:
            device, self._device = self._device, None
        if self._owns_device and isinstance(device, Device):
            device.close(cancel=cancel)

    def __reduce__(self) -> NoReturn:
        raise GemmateError("a compiled module cannot be pickled; save its `program` as a .gmx")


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
        with about(f"the compiled {self._name}"):
            tensors = tensors_of(bind(self._signature, args, kwargs))
            size, ports = self._batches.other_size(tensors), self.program.outputs
        if results := self._runner.run(self._batches.cut(tensors, size)):
            self.result = results[-1]
        jobs = [result.outputs for result in results]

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

    def __exit__(self, kind: object, *_: object) -> None:
        self._runner.close(cancel=kind is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        """Copies of a model share its program and its device."""
        shared = self._signature, self._batches, self._outputs, self._runner, self.result
        memo[id(self)] = twin = object.__new__(CompiledModule)
        memo.update((id(part), part) for part in shared)
        twin.__dict__.update(deepcopy(self.__dict__, memo))
        return twin

    def extra_repr(self) -> str:
        return self._name
