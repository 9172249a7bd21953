"""Refusals that name a request's field."""

from collections.abc import Iterator
from contextlib import contextmanager

from trt_attn.errors import InputError


class FieldError(InputError):
    """A refusal of one field of a request. `field` is its name in the OpenAI API."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Turn an InputError in the block into a FieldError for `field`."""
    try:
        yield
    except InputError as error:
        raise FieldError(field, str(error)) from error
