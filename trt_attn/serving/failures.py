"""Describes an unexpected failure for the log, which must hold no prompt."""

import traceback


def without_message(error: BaseException) -> str:
    """The exception's type and stack. Its message is left out, because a library's message may quote a prompt."""
    return f"{type(error).__name__}, at:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
