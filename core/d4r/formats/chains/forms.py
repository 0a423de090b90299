"""What every spelling of a chain is read into, and the words that errors share."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from d4r.errors import InputError, did_you_mean
from d4r.graph.effects import MAX_EFFECTS, MAX_TERMS

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

TOO_LARGE = f"a chain may have up to {MAX_BYTES >> 20} MiB of text"
TOO_DEEP = f"a chain may have up to {MAX_DEPTH} levels of nesting"
TOO_LONG = f"a chain may have up to {MAX_EFFECTS:,} effects, and {MAX_TERMS:,} terms in its expressions"


class Place(NamedTuple):
    """A character of `text`. In a list of dicts, `entry` says which value that text is."""

    text: str = ""
    offset: int = 0
    entry: str = ""

    def after(self, characters: int) -> "Place":
        return Place(self.text, self.offset + characters, self.entry)

    def error(self, message: str) -> InputError:
        return InputError(f"{self}: {message}")

    def __str__(self) -> str:
        if self.entry:
            return f"{self.entry}, column {self.offset + 1}" if self.text else self.entry
        line = self.text.count("\n", 0, self.offset) + 1
        column = self.offset - self.text.rfind("\n", 0, self.offset)
        return f"line {line}, column {column}"


class Form(NamedTuple):
    kind: Literal["symbol", "keyword", "string", "list", "map"]
    """Numbers are symbols."""
    place: Place
    """A string's is that of its first character."""
    text: str = ""
    """The text, without a keyword's colon or a string's quotes."""
    items: Sequence["Form"] = ()
    """A map's keys and values take turns."""

    @property
    def name(self) -> str:
        return self.text.replace("-", "_")

    def __str__(self) -> str:
        if self.kind in ("list", "map"):
            return f"a {self.kind}"
        return quoted({"keyword": f":{self.text}", "string": f'"{self.text}"'}.get(self.kind, self.text))


def quoted(text: str) -> str:
    """Quote text for a message, shortened and on one line."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:40])
    return f"`{shown}{'...' if text[40:] else ''}`"


def unknown(what: str, name: str, known: Collection[str]) -> str:
    return f"{quoted(name)} is no {what}" + did_you_mean(name, known, f"choose from {', '.join(known)}")


def refuse_recipe_form(head: Form) -> None:
    """The parts of the recipe language that have no meaning in one pass over one picture."""
    remedies = {
        "def": "write the chain in one piece, with ->",
        "let": "write the expression in place, or use a named value",
        "fn": "write the expression in place",
        "bind": "use a named value, and set it for each frame",
        "cond": "use (if TEST THEN OTHERWISE)",
        "case": "use (if TEST THEN OTHERWISE)",
    }
    if head.text in remedies:
        raise head.place.error(f"`{head.text}` is not supported; {remedies[head.text]}")
