"""How the buffers lie between the stages."""

from __future__ import annotations

from typing import Any

from amaranth import Module
from amaranth.lib import wiring

from ..spec.geometry import SCALE_PITCH_BYTES, SCALE_RECORD, Buffer, Geometry
from ..spec.rams import buffer_columns
from .buffers import InputBuffer, TableBuffer, WeightBuffer, WordBuffer
from .compute import Compute
from .load import Load
from .store import Store

_OWN_DESIGNS: dict[Buffer, Any] = {
    Buffer.INPUT: InputBuffer,
    Buffer.WEIGHT: WeightBuffer,
    Buffer.TABLE: TableBuffer,
}


def add_buffers(
    m: Module, geometry: Geometry, *, load: Load, weights: Load, compute: Compute, store: Store
) -> None:
    """Add each buffer to ``m``, between the stages that write it and the one that reads it."""
    # Writers that cannot wait come first. The sequencer keeps the output buffer's two apart.
    users: dict[Buffer, tuple[list[Any], Any]] = {
        Buffer.INPUT: ([store.input, load.input], compute.input),
        Buffer.RESIDUAL: ([load.residual], compute.residual),
        Buffer.ACC: ([compute.acc_write, load.acc], compute.acc),
        Buffer.WEIGHT: ([weights.weight], compute.weight),
        Buffer.SCALE: ([weights.scale], compute.scale),
        Buffer.TABLE: ([weights.table], compute.table),
        Buffer.OUTPUT: ([compute.raw_write, compute.output_write], store.output),
    }
    for buffer, (writers, reader) in users.items():
        if buffer in _OWN_DESIGNS:
            ram = _OWN_DESIGNS[buffer](geometry=geometry)
        else:
            word_bytes = geometry.word_bytes[buffer]
            records = [
                c for c in range(word_bytes) if c % SCALE_PITCH_BYTES < SCALE_RECORD.itemsize
            ]
            ram = WordBuffer(
                columns=buffer_columns(geometry)[buffer],
                word_bytes=word_bytes,
                read_bytes=len(reader.data) // 8,
                write_bytes=[len(writer.payload.strobe) for writer in writers],
                kept=records if buffer is Buffer.SCALE else None,
            )
        m.submodules[f"{buffer.name.lower()}_buffer"] = ram
        for index, writer in enumerate(writers):
            wiring.connect(m, writer, getattr(ram, f"write{index}"))
        lanes = (
            zip(reader, ram.read, strict=True) if buffer is Buffer.TABLE else [(reader, ram.read)]
        )
        for ends in lanes:
            wiring.connect(m, *ends)
