"""The error of a conversation that one field of its request is to blame for."""

from jaxq.errors import JaxqError


class FieldError(JaxqError):
    """`field` has the name that OpenAI's chat API gives it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
