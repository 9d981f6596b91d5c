"""Mutants that nothing outside the accelerator can tell from the design on ``tiny``, and why."""

EQUIVALENT: dict[str, str] = {}
