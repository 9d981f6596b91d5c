"""Cuts a batch of any size into the batches that a program was compiled for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from inspect import BoundArguments

import numpy as np
import torch
from torch.utils import _pytree as pytree

from gemmate.frontends.torch.tensors import Tensors, named_leaves
from gemmate.graph.ports import Port, check_names
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

_TOLERANCE = 1e-3
"""Of an output's range: a quarter of an 8-bit step, and far more than float sums differ by."""


@dataclass(frozen=True)
class Batches:
    ports: Mapping[str, Port]
    """The example's tensors."""
    fixed_because: str | None
    """Why no other batch size has a meaning, if none has."""

    def other_size(self, tensors: Tensors) -> int | None:
        """Check a call's tensors, and give their batch size if it is not the example's."""
        check_names(self.ports, tensors)
        sizes = {}
        for name, port in self.ports.items():
            x = tensors[name].numpy(force=True)
            rebatched = x.ndim == len(port.shape) > 0 and x.shape[1:] == port.shape[1:]
            port.check_input(port.shape if rebatched else x.shape, x.dtype)
            if x.shape != port.shape and self.fixed_because:
                raise GemmateError(
                    f"input {name!r} has shape {list(x.shape)}; expected {list(port.shape)}. "
                    f"The batch size is fixed, since {self.fixed_because}"
                )
            Port.plain(name, x.shape, x.dtype).checked(x)
            sizes[name] = x.shape[:1]
        if all(sizes[name] == port.shape[:1] for name, port in self.ports.items()):
            return None
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{name!r} has {size}" for name, (size,) in sizes.items())
            raise GemmateError(f"the inputs' batch sizes differ: {listed}")
        return int(*sizes.popitem()[1])

    def cut(self, tensors: Tensors, size: int | None) -> Iterator[dict[str, Array]]:
        """Each job's inputs. The last sample is repeated to fill the last job."""
        arrays = {name: x.numpy(force=True) for name, x in tensors.items()}
        if size is None:
            yield arrays
            return
        step = next(iter(self.ports.values())).shape[0]
        for start in range(0, size, step):
            rows = np.minimum(np.arange(start, start + step), size - 1)
            yield {name: x[rows] for name, x in arrays.items()}


def why_fixed(module: torch.nn.Module, example: BoundArguments, sample: Tensors) -> str | None:
    """Try whether the float module gives each row of a batch what it gives that row alone.

    The rows are drawn from the values of ``sample``, since the example's may be all zeros.
    """
    shapes = {name: x.shape for name, x in named_leaves(example.arguments).items()}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        return "the inputs do not share their first axis"
    size, generator = next(iter(shapes.values()))[0], torch.Generator().manual_seed(0)
    drawn = [
        sample[name].take(
            torch.randint(sample[name].numel(), (size + 1, *shape[1:]), generator=generator)
        )
        for name, shape in shapes.items()
    ]
    structure = pytree.tree_structure((example.args, example.kwargs))

    def run(start: int, stop: int) -> list[torch.Tensor]:
        args, kwargs = structure.unflatten([x[start:stop] for x in drawn])
        with torch.no_grad():
            outputs = pytree.tree_leaves(module(*args, **kwargs))
        if any(y.shape[:1] != (stop - start,) for y in outputs):
            raise GemmateError("an output's first axis is not the batch")
        return [y.double().nan_to_num(0, 0, 0) for y in outputs]

    try:
        parts = zip(run(0, size), run(size, size + 1), run(0, size + 1), strict=True)
        for first, last, whole in parts:
            error = (torch.cat([first, last]) - whole).abs().max()
            if error > _TOLERANCE * (whole.max() - whole.min()):
                return "a sample's result depends on the others in its batch"
    except GemmateError as refusal:
        return str(refusal)
    except Exception:  # The module's own code may raise anything.
        return "the float module fails on another"
    return None
