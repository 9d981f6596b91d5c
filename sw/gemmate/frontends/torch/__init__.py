"""The front end for PyTorch: it turns a module into a float model for the ONNX front end."""

from importlib import import_module

from gemmate_hw.spec.errors import GemmateError


def require_torch() -> None:
    """Call it before importing any module of this package."""
    for package in ("torch", "onnxscript"):
        try:
            import_module(package)
        except (ImportError, OSError) as error:
            raise GemmateError(
                f"PyTorch models need {package}, which cannot be imported ({error}); "
                "install Gemmate with its `torch` extra: pip install '.[torch]'"
            ) from None
