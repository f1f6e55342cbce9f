"""The library's logger."""

import logging

logger = logging.getLogger("millstream")


def log_error(message: str, *args: object, error: BaseException) -> None:
    """With the error's traceback. Given a falsy exception itself, `logging` would leave it out."""
    logger.error(message, *args, exc_info=(type(error), error, error.__traceback__))
