"""The one exception that users catch."""


class GemmateError(Exception):
    """Something that the user can put right. The message names the cause."""
