"""Parses expressions such as `1 + 0.1 * cosf(3.0f * t)`, with C's precedence."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from d4r.errors import InputError
from d4r.formats.chains.forms import MAX_DEPTH, TOO_DEEP, Form, Place, quoted
from d4r.formats.chains.postfix import NUMBER, OPERATORS, Postfix, function_called

_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
_COMPARISONS = (_PRECEDENCE["=="], _PRECEDENCE["<"])

# Everything is a float already, so a cast to one is white space.
_TOKEN = re.compile(
    rf"(?:\s|\(\s*+(?:float|double)\s*+\))*+((?P<word>(?:{NUMBER}|\w)\w*)|\*\*|&&|\|\||[<>=!]=|\S|\Z)"
)
_ADVICE = {
    "^": "; write a power as a ** b",
    "=": "; compare with ==",
    ",": "; numbers have a decimal point",
}


def add_infix(string: Form, postfix: Postfix) -> None:
    parser = _Parser(string, postfix)
    parser.expression()
    parser.expect("")


class _Parser:
    def __init__(self, string: Form, postfix: Postfix) -> None:
        self._string, self._postfix, self._depth = string, postfix, 0
        self._tokens = _TOKEN.finditer(string.text)
        self._next = next(self._tokens)

    def expression(self) -> None:
        self._binary()
        if self._next[1] == "?":
            _, place = self._take()
            with self._nested(place):
                self.expression()
                self.expect(":")
                self.expression()
            self._postfix.call("if", place)

    def expect(self, sign: str) -> None:
        """An empty sign is the end."""
        if self._next[1] != sign:
            raise self._unexpected(f"an operator or `{sign}`" if sign else "an operator")
        self._take()

    def _binary(self) -> None:
        """A loop with its own stack, so that a long sum is no nesting."""
        waiting: list[tuple[str, Place]] = []
        while True:
            self._unary()
            level = _PRECEDENCE.get(self._next[1], -1)
            while waiting and _PRECEDENCE[waiting[-1][0]] >= level:
                sign, place = waiting.pop()
                if _PRECEDENCE[sign] == level and level in _COMPARISONS:
                    raise self._place.error("comparisons do not chain; write a < b && b < c")
                self._postfix.call(OPERATORS[sign], place)
            if level < 0:
                return
            waiting.append(self._take())

    def _unary(self) -> None:
        if self._next[1] in ("+", "-", "!"):
            sign, place = self._take()
            with self._nested(place):
                self._unary()
            if sign != "+":
                self._postfix.call("neg" if sign == "-" else "not", place)
            return
        self._operand()
        if self._next[1] == "**":
            _, place = self._take()
            with self._nested(place):
                self._unary()
            self._postfix.call("pow", place)

    def _operand(self) -> None:
        if self._next["word"]:
            word, place = self._take()
            if self._next[1] == "(" and word.isidentifier():
                self._call(word, place)
            else:
                self._postfix.word(word, place)
        elif self._next[1] == "(":
            with self._nested(self._take()[1]):
                self.expression()
            self.expect(")")
        else:
            raise self._unexpected("a number, a name or `(`")

    def _call(self, spelling: str, place: Place) -> None:
        function, count = function_called(spelling, place), 0
        with self._nested(self._take()[1]):
            while self._next[1] == "," if count else self._next[1] != ")":
                if count:
                    self._take()
                self.expression()
                count += 1
                self._postfix.argument(function, count, place)
        self.expect(")")
        self._postfix.apply(function, spelling, count, place)

    @property
    def _place(self) -> Place:
        return self._string.place.after(self._next.start(1))

    def _take(self) -> tuple[str, Place]:
        taken = self._next[1], self._place
        self._next = next(self._tokens, self._next)
        return taken

    @contextmanager
    def _nested(self, place: Place) -> Iterator[None]:
        if self._depth == MAX_DEPTH:
            raise place.error(TOO_DEEP)
        self._depth += 1
        yield
        self._depth -= 1

    def _unexpected(self, wanted: str) -> InputError:
        token = self._next[1]
        found = quoted(token) if token else "the end of the expression"
        return self._place.error(f"expected {wanted}, but found {found}{_ADVICE.get(token, '')}")
