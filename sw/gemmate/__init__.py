"""Gemmate."""
