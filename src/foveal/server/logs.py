"""The form of the server's log: dated text, or a JSON object on each line."""

import json
import logging
import os
import re
from datetime import datetime

from foveal.server.options import ServerOptions

# uvicorn warns of every offer to change the protocol, which a server is free to ignore.
UPGRADE = re.compile("Unsupported upgrade|No supported WebSocket")


def set_up_logging(flags: ServerOptions) -> None:
    handler = logging.StreamHandler()
    if flags.log_format == "json":
        handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)
        os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[handler],
    )
    level = {"trace": "debug"}.get(flags.uvicorn_log_level, flags.uvicorn_log_level).upper()
    logging.getLogger("foveal").setLevel("INFO")
    logging.getLogger("foveal.access").setLevel(level)
    logging.getLogger("uvicorn.error").setLevel("WARNING" if level == "INFO" else level)
    logging.getLogger("uvicorn.error").addFilter(lambda record: not UPGRADE.match(str(record.msg)))


class JsonFormatter(logging.Formatter):
    """A record may bring further `fields`."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
