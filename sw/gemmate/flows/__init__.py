"""Whole jobs built on the API: export, synthesis, benchmarks and the generated docs."""
