"""What Cascade raises, and warns with, when an input is at fault."""

import difflib
import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_NOT_THE_USERS = ("cascade", "contextlib", "IPython")


class CascadeError(ValueError):
    """Raised for a bad input, such as an unknown name or a damaged file. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What Jupyter shows: the user's own lines, and then the message."""
        cause = self.__cause__.__traceback__ if self.__cause__ else None
        frames = [*traceback.extract_tb(users_frames(self.__traceback__)), *traceback.extract_tb(users_frames(cause))]
        lines = [f"At {place(frame.filename, frame.lineno or 0)}: {printable(frame.line)}" for frame in frames]
        return [*lines, f"CascadeError: {printable(self)}"]


class CascadeWarning(UserWarning):
    """Warns of something that did not stop the run but may affect its result, such as skipped rows of a trace."""


def unknown_name(kind: str, name: object, known: Iterable[str], otherwise: str = "") -> CascadeError:
    """An error that suggests the nearest known name. Failing that, it says `otherwise`, or lists them all."""
    choices = list(known)
    typed = str(name).lower()
    nearest = [choice for choice in choices if choice.lower() == typed]
    nearest = nearest or difflib.get_close_matches(typed, choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else otherwise or f"Choose from: {', '.join(choices)}."
    return CascadeError(f"Unknown {kind} {name!r}. {remedy}")


def place(filename: str, line: int) -> str:
    is_in_cell = "ipykernel" in filename or filename.startswith("<")
    return f"line {line} of {'its cell' if is_in_cell else Path(filename).name}"


def users_frames(whole: TracebackType | None) -> TracebackType | None:
    """The traceback without Cascade's own frames."""
    steps, kept = [], None
    while whole:
        steps.append(whole)
        whole = whole.tb_next
    for step in reversed(steps):
        if _is_users(step.tb_frame):
            kept = TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return kept


def warn_at_users_line(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = next((level for level, frame in enumerate(frames, 1) if _is_users(frame)), 2)
    warnings.warn(message, CascadeWarning, stacklevel=level)


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


def without_own_frames(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For a call that runs or compiles a user's policy, whose mistakes our frames would bury."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        try:
            return function(*arguments, **keywords)
        except CascadeError as error:
            error.__traceback__ = None
            raise

    return call


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that none of them reaches a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))
