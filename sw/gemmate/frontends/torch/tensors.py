"""The tensors among a module's arguments, by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import BoundArguments, Signature
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from gemmate.graph.host_ops import TYPES
from gemmate_hw.spec.errors import GemmateError

Tensors = dict[str, torch.Tensor]


def named_leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """With tuples, lists and dicts opened: ``x``, ``skips.0``, ``output.logits``."""
    named = {}
    for path, leaf in pytree.tree_leaves_with_path(dict(values)):
        name = ".".join(str(key).strip("[].'") for key in path)
        if name in named:
            raise GemmateError(f"two tensors would both be called {name!r}")
        named[name] = leaf
    return named


def bind(forward: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundArguments:
    """The same for an argument by position as by keyword, and for a default as for none."""
    try:
        bound = forward.bind(*args, **kwargs)
    except TypeError as error:
        raise GemmateError(f"forward({', '.join(forward.parameters)}): {error}") from None
    for name, value in list(bound.arguments.items()):
        if value is forward.parameters[name].default:
            del bound.arguments[name]
    return bound


def bind_sample(forward: Signature, sample: Any) -> BoundArguments:
    """A sample is one argument, a tuple or list of them, or a dict of keyword arguments."""
    if isinstance(sample, Mapping):
        return bind(forward, (), sample)
    return bind(forward, sample if isinstance(sample, tuple | list) else (sample,), {})


def tensors_of(call: BoundArguments) -> Tensors:
    """Each can be viewed as an array. Refuses any other argument."""
    tensors = named_leaves(call.arguments)
    for name, x in tensors.items():
        what = f"input {name!r}"
        if not isinstance(x, torch.Tensor):
            raise GemmateError(f"{what} is a {type(x).__name__}; it must be a tensor")
        if torch.jit.is_tracing() or is_fake(x):
            raise GemmateError(f"{what} comes from a tracer; the accelerator needs real values")
        if x.device.type != "cpu":
            raise GemmateError(f"{what} is on the device {str(x.device)!r}; it must be on the CPU")
        if x.layout != torch.strided or x.is_nested:
            raise GemmateError(f"{what} is sparse or nested; it must be a dense tensor")
        if (dtype := str(x.dtype).removeprefix("torch.")) not in TYPES:
            raise GemmateError(f"{what} has type {dtype}, which is not supported; use float32")
        if x.requires_grad and torch.is_grad_enabled():
            raise GemmateError(
                f"{what} needs gradients, which the accelerator does not compute; "
                "detach it, or work under `torch.no_grad()`"
            )
    return tensors


@contextmanager
def about(subject: str) -> Iterator[None]:
    try:
        yield
    except GemmateError as error:
        raise GemmateError(f"{subject}: {error}") from error.__cause__
