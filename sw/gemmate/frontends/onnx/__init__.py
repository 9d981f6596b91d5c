"""The front end for ONNX models in QDQ form."""

from .reader import read

__all__ = ["read"]
