"""With no command: serve /metrics and the status page until told to stop."""

import argparse
import logging

from ray_memory_exporter.app import App
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import log_level, read_settings
from ray_memory_exporter.support.process_title import set_title
from ray_memory_exporter.support.text import printable

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=log_level(args), format="%(asctime)s %(levelname)s %(message)s")
    app = App(read_settings(args))
    set_title(f":{app.web.port}")
    app.notices.subscribe(_log)
    app.serve_until_signalled()


def _log(notice: Notice) -> None:
    if notice.kind not in CAUSES:  # The recorder logs incidents itself.
        level = logging.INFO if notice.severity == "info" else logging.WARNING
        log.log(level, "%s", printable(" ".join(notice.lines)))
