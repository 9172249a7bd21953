"""Refusals that name a request's field."""

from collections.abc import Iterator
from contextlib import contextmanager

from trt_attn.errors import InputError


class FieldError(InputError):
    """`field` is the name in the OpenAI API."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FieldError(field, str(error)) from error
