"""From the bytes of a YAML or JSON file to plain Python values, in bounded time and memory.

PyYAML parses, but its loader is not used: it reads ``1e-3`` as text and ``no`` as false, lets a
repeated key win silently, and puts no limit on what aliases expand to.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from nstar.errors import Problem, SpecError, TooLargeError
from nstar.settings import Settings

MOST_VALUES = 50_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_LONGEST_NUMBER = 64
_WIDE_SPACES = re.compile("[\u00a0\u2007\u202f\u3000]")
_SPACING = re.compile("(?m)(?:^[ -]*|[:,] *)[\u00a0\u2007\u202f\u3000][ \u00a0\u2007\u202f\u3000]*")


def read_document(source: bytes | str, settings: Settings) -> Any:
    """The one document in ``source``. Mapping keys are always text."""
    check_size(len(source), settings)
    text = source.removeprefix("\ufeff") if isinstance(source, str) else _decode(source)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Pasted from a chat or a README. The fence's lines are left blank, to keep line numbers.
    text = re.sub(r"(?m)^```\w* *$", "", text) if text.lstrip().startswith("```") else text
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        return _Builder(yaml.parse(_plain_spacing(text), _LOADER), settings.max_nesting).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        cause = " ".join(filter(None, [error.problem, error.context]))
        if "nesting depth" in cause:  # the scanner reads ahead, and has a limit of its own
            cause = _too_deep(settings.max_nesting)
        elif mark and (habit := _habit(text.split("\n")[: mark.line + 1])):
            cause = habit
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise _refusal("", f"{where}not valid YAML or JSON: {cause}") from None
    except (yaml.YAMLError, UnicodeError):
        raise _refusal("", "not a text file: a spec is YAML or JSON") from None


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_spec_bytes:
        limit = settings.max_spec_bytes.human_readable(separator=" ")
        raise TooLargeError(f"the spec is larger than {limit} (NSTAR_MAX_SPEC_BYTES)")


def _refusal(path: str, message: str) -> SpecError:
    return SpecError([Problem(path, message)])


def _habit(lines: list[str]) -> str | None:
    """A habit from other formats that would explain a fault on the last of these lines."""
    if re.match(r" *\t", lines[-1]):
        return "this line is indented with a tab and others with spaces; use spaces"
    if any(line.lstrip().startswith(("//", "/*")) for line in lines[-2:]):
        return "a comment starts with #, and not with // or /*"
    return None


def _too_deep(limit: int) -> str:
    return f"nested more than {limit} deep (NSTAR_MAX_NESTING)"


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding or "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _json_as_yaml(text: str) -> str:
    """JSON is YAML but for tabs and for characters escaped as surrogate pairs."""

    def joined(escape: re.Match[str]) -> str:
        pair = escape.group(1)
        return json.loads(f'"{pair}"') if pair else escape.group()

    pairs = r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\\\"
    return re.sub(pairs, joined, text.replace("\t", " "))


def _plain_spacing(text: str) -> str:
    """Indentation as editors and web pages leave it: tabs throughout, or no-break spaces."""
    if _WIDE_SPACES.search(text):
        text = _SPACING.sub(lambda gap: _WIDE_SPACES.sub(" ", gap.group()), text)
    if not re.search(r"(?m)^ +[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs.group()), text)
    return re.sub(r"(?m)^[ \t]+$", "", text).rstrip("\x1a")


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag == "tag:yaml.org,2002:str" or len(text) > _LONGEST_NUMBER:
        return text
    number = text.replace("\u2212", "-")
    if _INTEGER.fullmatch(number):
        return int(number)
    if _FLOAT.fullmatch(number):
        return float(number)
    return _WORDS.get(text.lower(), text)


class _Builder:
    """Builds values from parser events, counting what aliases stand for as it goes."""

    def __init__(self, events: Iterator[Any], most_depth: int) -> None:
        self._events = events
        self._most_depth = most_depth
        self._values = 0
        self._deepest = 0
        self._anchors: dict[str, tuple[Any, int, int]] = {}

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, "", 0)
                if value is not None and found is not None:
                    raise self._fault(event, "", "a second document starts; a spec is one")
                found = found if value is None else value
        return found

    def _fault(self, event: Any, path: str, message: str) -> SpecError:
        return _refusal(path, f"line {_line(event)}: {message}")

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > self._most_depth:
            raise self._fault(event, "", _too_deep(self._most_depth))
        if self._values > MOST_VALUES:
            raise self._fault(event, "", f"more than {MOST_VALUES:,} values, with aliases expanded")

    def _value(self, event: Any, path: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fault(event, path, f"*{event.anchor} has no &{event.anchor} before it")
            value, values, height = self._anchors[event.anchor]
            self._count(event, values, depth + height)
            return value
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|map|seq)", event.tag):
            raise self._fault(event, path, "a spec holds plain values, and no YAML tags")
        before, deepest, self._deepest = self._values, self._deepest, depth
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            # `name: 007` is a name, not seven.
            value = _scalar(event)
            value = event.value if path == "name" and value is not None else value
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._until_end())
            value = [self._value(item, f"{path}[{i}]", depth + 1) for i, item in items]
        else:
            value = self._mapping(path, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for event in self._until_end():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fault(event, path, "a key must be plain text")
            key = event.value
            place = f"{path}.{key[:100]}" if path else key[:100]
            if key in lines:
                raise self._fault(event, place, f"repeated; it is first set on line {lines[key]}")
            lines[key] = _line(event)
            value = self._value(next(self._events), place, depth)
            if key != "<<" or event.style:
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise self._fault(event, place, "only mappings can be merged")
                merged |= {name: item for name, item in part.items() if name not in merged}
        return merged | own
