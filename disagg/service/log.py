"""A JSON object a line, on standard error."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

_logger = logging.getLogger("disagg")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote a prompt or a header.
            line |= {"exception": type(error).__name__, "traceback": traceback.format_tb(error.__traceback__)}
        return json.dumps(line)


def start() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json())
    logging.basicConfig(handlers=[handler])
    _logger.setLevel(logging.INFO)


def event(name: str, **fields: object) -> None:
    _logger.info(name, extra={"fields": fields})


def fault() -> None:
    """Report the exception that is being handled."""
    _logger.exception("fault")
