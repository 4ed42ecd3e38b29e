"""A server's flags, as a shell and vLLM's parser would split and read them."""

import contextlib
import itertools
import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cascade import storage
from cascade.errors import CascadeError

_SHORT = {
    **{"-tp": "tensor-parallel-size", "-dp": "data-parallel-size", "-ep": "enable-expert-parallel"},
    **{"-pp": "pipeline-parallel-size", "-dcp": "decode-context-parallel-size", "-q": "quantization"},
    **{"-pcp": "prefill-context-parallel-size", "-sc": "speculative-config", "-cc": "compilation-config"},
}
_ENDS_COMMAND = ("|", "||", "&", "&&", ";", "#")


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"^\s*#.*|\\\s*\n", " ", text, flags=re.MULTILINE))
    except ValueError as error:
        raise CascadeError(f"Cannot read the vLLM command: {error}. Check its quotes.") from None


class Flags(dict[str, Any]):
    """Each flag's value, or True. Reading one takes it out, which leaves those that are ignored."""

    def __init__(self, words: Sequence[str], known: Collection[str] = ()) -> None:
        """The words after `serve`. As in vLLM, the start of a flag that is `known` stands for it."""
        name = "model"
        for word in itertools.takewhile(lambda word: word not in _ENDS_COMMAND, words):
            if re.match(r"--?[a-zA-Z]", word):
                flag, has_value, value = word.partition("=")
                name = _SHORT.get(flag) or flag.lstrip("-").replace("_", "-")
                whole = [each for each in known if each.startswith(name)]
                name = whole[0] if len(whole) == 1 and "-" in name else name
                self[name] = value if has_value else True
            elif self.get(name, True) is True and word != "serve":
                self[name] = word
        if "config" in self:
            self._read_beneath(str(self.pop("config")))

    def _read_beneath(self, path: str) -> None:
        content = storage.parse_yaml(storage.read_text(path))
        if not isinstance(content, dict):
            raise CascadeError(f"{path} is not a vLLM config. That is a mapping, such as `tensor-parallel-size: 2`.")
        for name, value in content.items():
            if value is not None:
                self.setdefault(str(name).replace("_", "-"), value if isinstance(value, bool | dict) else str(value))

    def switch(self, name: str) -> bool | None:
        on, off = self.pop(name, None), self.pop(f"no-{name}", None)
        return False if off else None if on is None else bool(on)

    def count(self, name: str) -> int | None:
        """In vLLM, 1k is 1,000 and 1K is 1,024."""
        if (value := self.pop(name, None)) is None:
            return None
        if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[kmg]))?)([kKmMgG]?)", str(value))):
            raise CascadeError(f"vLLM's --{name} needs a whole number, not {value!r:.40}.")
        power = " kmg".index(found[2].lower() or " ")
        return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)

    def number(self, name: str, default: float | None = None) -> float | None:
        value = self.pop(name, default)
        try:
            return None if value is None else float(str(value))
        except ValueError:
            raise CascadeError(f"vLLM's --{name} needs a number, not {value!r:.40}.") from None

    def choice(self, name: str, known: Mapping[str, str | None]) -> str | None:
        if (value := self.pop(name, "auto")) != "auto" and value not in known:
            raise CascadeError(f"Cascade has no step times for --{name} {value!r:.40}. Use one of {', '.join(known)}.")
        return known.get(value)

    def mapping(self, name: str, example: str) -> dict[str, Any]:
        """Empty if it is not given."""
        value = given = self.pop(name, {})
        with contextlib.suppress(ValueError):
            value = json.loads(given) if isinstance(given, str) else given
        if not isinstance(value, dict):
            raise CascadeError(f"--{name} needs JSON, as in {example}, not {given!r:.60}.")
        return value
