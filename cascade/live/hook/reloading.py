"""Noticing that the config file, or the profile that it names, has been saved again."""

from collections import deque
from collections.abc import Callable
from pathlib import Path

from vllm.logger import init_logger

from cascade import storage
from cascade.errors import CascadeError
from cascade.live.config import Config, load_config
from cascade.live.hook.startup import Setup

logger = init_logger("vllm.cascade")


class Reloader:
    """Works on the housekeeper's thread, so that the engine never waits for a file or for the compiler."""

    def __init__(self, path: str | None, config: Config, prepare: Callable[[Config], Setup]) -> None:
        self._path, self._prepare = path and storage.expanded(path).absolute(), prepare
        self.accepted: deque[Setup] = deque(maxlen=1)  # for the engine's thread to take
        self._profile = Path(config.hardware)
        self._loaded = self._seen = self._stamps()

    def poll(self) -> tuple[str | None, Setup | None]:
        """The outcome, if there was a change. It counts once it has stood for two polls, so that it is complete."""
        before, self._seen = self._seen, self._stamps()
        if not self._path or self._seen != before or self._seen == self._loaded:
            return None, None
        self._loaded = self._seen
        try:
            setup = self._prepare(load_config(self._path))
        except Exception as error:  # whatever is wrong with it, the server goes on
            logger.error("Cascade keeps its old config. %s", error, exc_info=not isinstance(error, CascadeError))
            return "refused", None
        self._profile = Path(setup.config.hardware)
        self._loaded = self._seen = self._seen[0], _stamp(self._profile)
        logger.info("Cascade has reloaded %s, with mode: %s.", self._path, setup.config.mode)
        return "accepted", setup

    def _stamps(self) -> tuple[object, object]:
        return self._path and _stamp(self._path), _stamp(self._profile)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
