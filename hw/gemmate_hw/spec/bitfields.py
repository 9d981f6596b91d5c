"""Named fields packed from bit 0 upward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from .arithmetic import signed_range, wrap
from .errors import GemmateError

WORD_BITS = 32
WORD_BYTES = WORD_BITS // 8


@dataclass(frozen=True)
class Field:
    """One value, or with ``repeat`` a tuple of them. It is stored less ``bias``."""

    name: str
    bits: int
    doc: str
    kind: type = int
    signed: bool = False
    bias: int = 0
    repeat: int | None = None

    @property
    def total_bits(self) -> int:
        return self.bits * (self.repeat or 1)

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value."""
        low, high = signed_range(self.bits) if self.signed else (0, (1 << self.bits) - 1)
        return low + self.bias, high + self.bias

    def pack(self, value: Any) -> int:
        low, high = self.limits
        items = value if self.repeat else (value,)
        if len(items) != (self.repeat or 1):
            raise GemmateError(f"{self.name} has {len(items)} values, not {self.repeat}")
        packed = 0
        for item in reversed(items):
            if not low <= item <= high:
                raise GemmateError(f"{self.name} = {item}: must be from {low} to {high}")
            packed = packed << self.bits | (int(item) - self.bias) & (1 << self.bits) - 1
        return packed

    def unpack(self, packed: int) -> Any:
        items = []
        for index in range(self.repeat or 1):
            raw = packed >> index * self.bits & (1 << self.bits) - 1
            value = (wrap(raw, self.bits) if self.signed else raw) + self.bias
            try:
                items.append(self.kind(value))
            except ValueError:
                raise GemmateError(f"{value} is no {self.name}") from None
        return tuple(items) if self.repeat else items[0]


@dataclass(frozen=True)
class Format:
    """Fields side by side, padded to whole 32-bit words."""

    fields: tuple[Field, ...]

    @cached_property
    def words(self) -> int:
        return -(-sum(field.total_bits for field in self.fields) // WORD_BITS)

    def __getitem__(self, name: str) -> Field:
        return self._by_name[name]

    def offsets(self) -> Iterator[tuple[int, Field]]:
        """Each field, after its lowest bit."""
        offset = 0
        for field in self.fields:
            yield offset, field
            offset += field.total_bits

    def pack(self, values: Mapping[str, Any]) -> int:
        """Each value must be hashable."""
        return sum([pack(values[name]) << offset for name, offset, _, pack, _ in self._coders])

    def unpack(self, packed: int) -> dict[str, Any]:
        return {name: unpack(packed >> at & mask) for name, at, mask, _, unpack in self._coders}

    @cached_property
    def _by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    @cached_property
    def _coders(self) -> list[tuple[str, int, int, Callable[[Any], int], Callable[[int], Any]]]:
        """They remember, because a field takes few values in a stream."""
        return [
            (
                field.name,
                at,
                (1 << field.total_bits) - 1,
                lru_cache(field.pack),
                lru_cache(field.unpack),
            )
            for at, field in self.offsets()
        ]
