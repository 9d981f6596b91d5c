"""Formal proofs of the bus blocks, queues and burst makers. ``docs/proofs.md`` describes them."""
