"""Turns forms into the steps of a chain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from d4r.formats.chains.forms import TOO_LONG, Form, refuse_recipe_form, unknown
from d4r.formats.chains.postfix import OPERATORS, Postfix
from d4r.formats.chains.prefix import add_expression
from d4r.graph.effects import MAX_EFFECTS, Step
from d4r.graph.signatures import EFFECTS

_SMALLEST_DIVISOR = float(np.finfo(np.float32).tiny)
"""GPUs may take anything smaller for 0."""

_UNSUPPORTED = {
    "blur sharpen bloom emboss edge_detect outline neon_glow rgb_split crt": "it needs several samples",
    "echo trails strobe datamosh": "it needs earlier frames",
    "resize ascii_art ascii_zones pixelsort": "it works on the whole frame",
    "mirror swirl fisheye wave kaleidoscope pixelate tile_grid": "rotate, zoom, flip and ripple move pixels",
    "layer": "blend mixes in a second picture",
}

_Pair = tuple[Form, Form]


@dataclass(frozen=True)
class Chain:
    steps: list[Step]
    """The steps, in the form that `Effects` takes."""
    places: dict[str, str]
    """The place where each named value first stands, such as "line 2, column 14"."""


def build_chain(forms: Sequence[Form]) -> Chain:
    builder = _Builder()
    builder.add_all(forms)
    return Chain(builder.steps, builder.postfix.places)


class _Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.postfix = Postfix()
        self._has_picture = False
        """True once a source or an effect has been read, which all that follows takes as its input."""

    def add_all(self, forms: Sequence[Form]) -> None:
        for form in forms:
            if form.kind == "map":
                self._add_map(form)
            elif form.kind != "list":
                self._add_effect(form, [])
            elif form.items and form.items[0].kind not in ("list", "map"):
                self._add_call(form.items[0], form.items[1:])
            else:
                self.add_all(form.items)

    def _add_map(self, form: Form) -> None:
        pairs = list(_pairs(form.items))
        names = [value for key, value in pairs if key.text == "op"]
        if len(names) != 1:
            raise form.place.error('it needs one `op`, the name of the effect, as in {"op": "invert"}')
        self._add_effect(names[0], [(key, value) for key, value in pairs if key.text != "op"])

    def _add_call(self, head: Form, rest: Sequence[Form]) -> None:
        refuse_recipe_form(head)
        if head.text == "->":
            self.add_all(rest)
        elif head.text == "recipe":
            self.add_all(_recipe_body(rest))
        elif head.text == "source":
            if self._has_picture:
                raise head.place.error("a chain has one `source`, which comes first")
            self._has_picture = True
        else:
            if head.text == "effect":
                if not rest:
                    raise head.place.error("`effect` needs a name, as in (effect invert)")
                head, *rest = rest
            _check_effect(head)
            if rest and rest[0].kind == "list":
                self._add_input(head, rest[0])
                rest = rest[1:]
            self._add_effect(head, list(_pairs(rest)))

    def _add_input(self, name: Form, form: Form) -> None:
        if form.items and form.items[0].text in OPERATORS:
            raise form.place.error("an expression needs its parameter's name before it, such as :amount")
        if self._has_picture:
            advice = "; the second picture is given as `other`" if EFFECTS[name.name].takes_other else ""
            raise form.place.error(f"{name.name} already has its input, from the form before{advice}")
        self.add_all([form])

    def _add_effect(self, name: Form, pairs: Sequence[_Pair]) -> None:
        _check_effect(name)
        if len(self.steps) == MAX_EFFECTS:
            raise name.place.error(TOO_LONG)
        effect = EFFECTS[name.name]
        given: dict[str, list[float | str]] = {}
        for key, value in pairs:
            if key.name not in effect.defaults:
                raise key.place.error(unknown(f"parameter of {name.name}", key.text, effect.defaults))
            if key.name in given:
                raise key.place.error(f"`{key.name}` is given twice; keep one")
            add_expression(value, self.postfix)
            given[key.name], constant = self.postfix.finish()
            if key.name in effect.nonzero and constant is not None and abs(constant) < _SMALLEST_DIVISOR:
                raise value.place.error(f"{name.name} divides by `{key.name}`, so it cannot be {constant:g}")
        for parameter, default in effect.defaults.items():
            if parameter not in given:
                for term in default:
                    for each in given.get(term, [term]) if isinstance(term, str) else [term]:
                        self.postfix.term(each, name.place)
                given[parameter], _ = self.postfix.finish()
        self.steps.append({"op": name.name, **{each: given[each] for each in effect.defaults}})
        self._has_picture = True


def _check_effect(name: Form) -> None:
    if name.kind not in ("symbol", "string"):
        raise name.place.error(f"expected an effect, such as (rotate :angle 30), but found {name}")
    if name.name in EFFECTS:
        return
    for names, reason in _UNSUPPORTED.items():
        if name.name in names.split():
            raise name.place.error(f"`{name.name}` is not supported; {reason}")
    raise name.place.error(unknown("effect", name.text, EFFECTS))


def _pairs(forms: Sequence[Form]) -> Iterator[_Pair]:
    """Yield keywords with their values, and those of maps among them."""
    remaining = iter(forms)
    for form in remaining:
        if form.kind == "map":
            yield from _pairs(form.items)
        elif form.kind != "keyword":
            raise form.place.error(f"expected a parameter's name, such as :amount, but found {form}")
        elif (value := next(remaining, None)) is None or value.kind == "keyword":
            raise form.place.error(f"{form} needs a value")
        else:
            yield form, value


def _recipe_body(forms: Sequence[Form]) -> list[Form]:
    """Return a recipe's forms without its name, or settings such as `:version "1"`."""
    remaining = iter(forms[1:] if forms and forms[0].kind in ("string", "symbol") else forms)
    body = []
    for form in remaining:
        if form.kind != "keyword":
            body.append(form)
        elif next(remaining, None) is None:
            raise form.place.error(f"{form} needs a value")
    return body
