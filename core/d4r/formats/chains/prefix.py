"""Turns a parameter's form, such as `(* t 30)`, into postfix terms."""

from d4r.formats.chains.forms import Form, refuse_recipe_form
from d4r.formats.chains.infix import add_infix
from d4r.formats.chains.postfix import OPERATORS, Postfix, function_called

_SIGNS = OPERATORS | {"=": "eq", "not=": "ne", "!": "not"}


def add_expression(form: Form, postfix: Postfix) -> None:
    if form.kind == "symbol":
        postfix.word(form.text, form.place)
    elif form.kind == "string":
        add_infix(form, postfix)
    elif form.kind == "list" and form.items:
        _add_call(form, postfix)
    else:
        found = "an empty list" if form.kind == "list" else form
        raise form.place.error(f"expected a number, a name or an expression, but found {found}")


def _add_call(form: Form, postfix: Postfix) -> None:
    head, *arguments = form.items
    refuse_recipe_form(head)
    if head.text not in _SIGNS and arguments[1:] and arguments[0].text in _SIGNS:
        raise head.place.error('the operator comes first, as in (* t 30); or write "t * 30", in quotes')
    if head.kind != "symbol":
        raise head.place.error(f"expected a function's name, but found {head}")
    function = _SIGNS.get(head.text) or function_called(head.text, head.place)
    if function == "sub" and len(arguments) == 1:
        function = "neg"
    for count, argument in enumerate(arguments, 1):
        add_expression(argument, postfix)
        postfix.argument(function, count, head.place)
    postfix.apply(function, head.text, len(arguments), head.place)
