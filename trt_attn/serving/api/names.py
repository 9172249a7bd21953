"""The names that the one served model answers to."""

import re
from collections.abc import Iterable

_OPENAIS = re.compile(r"(dall-e|gpt-image|chatgpt-image|sora)(-[\w.-]+)?")


def is_name_of(given: str, names: Iterable[str]) -> bool:
    """Whether `given` is one of `names` or of OpenAI's image and video models.

    Case does not count, nor does what comes before a slash: an owner on the Hub, or a gateway's provider.
    """
    return bool(_OPENAIS.fullmatch(_last_part(given))) or _last_part(given) in map(_last_part, names)


def is_dall_e(given: str | None) -> bool:
    return _last_part(given or "").startswith("dall-e")


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].casefold()
