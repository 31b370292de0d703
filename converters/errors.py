"""The one error type that users see."""


class Ds4jaxError(Exception):
    """Something that the user can put right. The message is one line, and names the cause."""
