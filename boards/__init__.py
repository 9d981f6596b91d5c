"""Data files: one folder a board, with its presets."""
