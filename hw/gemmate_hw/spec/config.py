"""The generator's parameters, and the rules that they must keep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from .errors import GemmateError
from .geometry import MAX_BUFFER_KIB, Geometry
from .memory import Memory, resolve_memory

_MAX_CLOCK_MHZ = 2000


def _powers_of_two(low: int, high: int) -> dict[str, Any]:
    allowed = [1 << n for n in range(low.bit_length() - 1, high.bit_length())]
    return {"allowed": allowed, "rule": f"a power of two from {low} to {high}"}


def _one_of(allowed: Sequence[int]) -> dict[str, Any]:
    *most, last = map(str, allowed)
    return {"allowed": allowed, "rule": f"{', '.join(most)} or {last}" if most else last}


def _key(doc: str, rule: Mapping[str, Any]) -> Any:
    return field(metadata={"doc": doc, **rule})


_BLOCK = _powers_of_two(2, 64)
_BITS = _one_of((4, 8, 16))
_KIB = _powers_of_two(1, MAX_BUFFER_KIB)


@dataclass(frozen=True, kw_only=True)
class Config:
    """One accelerator. Get one from :meth:`load`, and vary it with ``dataclasses.replace``."""

    block_in: int = _key("Inputs that the array sums a cycle, for each output", _BLOCK)
    block_out: int = _key("Outputs that the array works on at once", _BLOCK)
    input_bits: int = _key("Width of an activation", _BITS)
    weight_bits: int = _key("Width of a weight", _BITS)
    input_kib: int = _key("Input buffer", _KIB)
    weight_kib: int = _key("Weight buffer", _KIB)
    acc_kib: int = _key("Accumulator buffer, for split reductions", _KIB)
    output_kib: int = _key("Output buffer", _KIB)
    residual_kib: int = _key("Buffer for the second operand of an addition", _KIB)
    scale_channels: int = _key(
        "Channels whose bias and scale are on chip at once", _powers_of_two(128, 65536)
    )
    epilogue_lanes: int = _key(
        "Sums finished a cycle; capped at the array's shorter side", _powers_of_two(1, 64)
    )
    depthwise_taps: int = _key(
        "Depthwise taps a cycle; capped at `block_in`", _one_of((1, 2, 3, 4))
    )
    bus_bits: int = _key("Data width of each memory port", _powers_of_two(32, 512))
    memory_ports: int = _key("AXI4 master ports", _one_of((1, 2, 3, 4)))
    cores: int = _key("Cores behind the control port", _one_of((1,)))
    clock_mhz: float = field(
        metadata={
            "doc": "Clock, for every figure in milliseconds",
            "rule": f"a number from 1 to {_MAX_CLOCK_MHZ}",
        }
    )
    memory: str | Memory = field(
        metadata={"doc": "The simulated DRAM", "rule": "a name, or a table of rates and latencies"}
    )

    def __post_init__(self) -> None:
        for key in fields(self):
            value = getattr(self, key.name)
            if key.name == "memory":
                described = resolve_memory(value)
                object.__setattr__(self, "memory", value if isinstance(value, str) else described)
                continue
            if key.name == "clock_mhz":
                valid = type(value) in (int, float) and 1 <= value <= _MAX_CLOCK_MHZ
            else:
                valid = type(value) is int and value in key.metadata["allowed"]
            if not valid:
                rule = key.metadata["rule"] + ", with no quotes" * isinstance(value, str)
                raise GemmateError(f"{key.name} = {value!r}: must be {rule}")
        Geometry(self).check()

    @staticmethod
    def load(source: str | os.PathLike[str]) -> Config:
        """Read a preset by name, or a TOML file that overrides the preset named by its ``base``."""
        from .presets import read_config  # Keeps the TOML parser off a board.

        return read_config(source)


def config_to_dict(config: Config) -> dict[str, Any]:
    """Every key and its value, ready for JSON."""
    return asdict(config)


def config_from_dict(values: Mapping[str, Any]) -> Config:
    """The inverse of :func:`config_to_dict`."""
    keys = [key.name for key in fields(Config)]
    for name in values:
        if name not in keys:
            close = get_close_matches(name.lower(), [*keys, "base"], n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(keys)}"
            raise GemmateError(f"unknown key {name!r}; {hint}")
    if missing := [name for name in keys if name not in values]:
        raise GemmateError(f"no value for {', '.join(missing)}")
    return Config(**values)


def hardware_keys(config: Config) -> dict[str, int]:
    """The keys that shape the circuit. Configs that agree on these run the same programs."""
    return {
        key.name: getattr(config, key.name) for key in fields(config) if "allowed" in key.metadata
    }
