"""The suites of ``gemmate bench``. Each has a ``measure``, whose result is ready for JSON."""
