"""Mutants that nothing outside the accelerator can tell from the design on ``tiny``, and why."""

_TIE = "of two equal values, either will do"

EQUIVALENT: dict[str, str] = {
    "core/accumulators.py Slicer.elaborate: rest.lanes[log2(width):].any()"
    " -> rest.lanes[log2(width):].all()": "on `tiny` the operand has one bit",
    "core/accumulators.py Accumulators.elaborate:"
    " term[:value_bits].as_signed() < total[:value_bits].as_signed()"
    " -> term[:value_bits].as_signed() <= total[:value_bits].as_signed()": _TIE,
    "core/alu.py _pick: value < operand -> value <= operand": _TIE,
    "core/descriptor.py Descriptor.elaborate: self.i.valid & in_regions -> in_regions": (
        "a region's last word shares its beat with the one before, so no gap comes between them"
    ),
    "core/load.py Load._write: advance & (pieces.valid | s1_valid) -> advance": (
        "the term only lets the data registers rest while they hold nothing"
    ),
    "core/words.py WordReader.elaborate: Mux(word.last, 0, lane + 1) -> lane + 1": (
        "only the descriptor has a span after it, and it ends with a whole beat"
    ),
}
