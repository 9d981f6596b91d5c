"""Two accelerators in a chain: where their jobs lie, and the files that say so."""
