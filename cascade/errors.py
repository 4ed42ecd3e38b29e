"""What Cascade raises, and warns with, when an input is at fault."""

import difflib
from collections.abc import Iterable


class CascadeError(ValueError):
    """Raised for a bad input, such as an unknown name or a damaged file. The message names the cause and the remedy."""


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


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that none of them reaches a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))
