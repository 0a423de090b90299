import json
import math
import re
import time
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
from d4r.formats.chains import read_chain
from d4r.graph import Effects
from d4r.graph.effects import MAX_TERMS
from d4r.graph.shapes import Shape
from d4r.graph.signatures import EFFECTS
from d4r.reference.effects import evaluate_expression
from helpers import damaged

TEXT = "(-> (rotate :angle (* t 30)) (hue_shift :degrees 90))"
DICTS = [{"op": "rotate", "angle": "t * 30"}, {"op": "hue_shift", "degrees": 90}]


def value_of(expression, **values):
    (step,) = read_chain(f"(brightness :factor {expression})").steps
    return evaluate_expression(step["factor"], values)


def refusal(source):
    with pytest.raises(d4r.InputError) as caught:
        read_chain(source)
    return str(caught.value)


def test_steps_are_postfix_with_every_parameter():
    middle = [0.5, "mul()", 0.5, "sub()"]
    assert read_chain(TEXT).steps == [
        {
            "op": "rotate",
            "angle": ["t", 30, "mul()"],
            "center_x": ["width", *middle],
            "center_y": ["height", *middle],
        },
        {"op": "hue_shift", "degrees": [90]},
    ]


@pytest.mark.parametrize(
    "source",
    [
        DICTS,
        json.dumps(DICTS, indent=2),
        (DICTS[0], {"degrees": np.float32(90), "op": "hue-shift"}),
        "(-> (effect rotate :angle (* t 30)) (effect hue-shift :degrees 90))",
        '(effect hue_shift (effect rotate (source :path "a b.mp4") :angle "t*30") :degrees 9e1)',
        "(hue_shift (rotate :angle (* t 30.0f)) :degrees +90)",
        "[-> [rotate {:angle [* t 30]}] (-> (hue_shift {:degrees 90,}))]",
        "[(rotate :angle (* t 30)), {:op hue_shift :degrees 90}]",
        f'; a ) comment\n(recipe "a ; (name" :version "1" (-> (source "in.mp4") {TEXT})) ; "another',
    ],
)
def test_spellings_agree(source):
    assert read_chain(source).steps == read_chain(TEXT).steps


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [f"; café\r\n{TEXT}\r\n", f"; note\r{TEXT}", json.dumps(DICTS)])
def test_files_as_editors_save_them(tmp_path, encoding, text):
    path = tmp_path / "look.fx"
    path.write_bytes(text.encode(encoding))
    assert read_chain(path).steps == read_chain(str(path)).steps == read_chain(TEXT).steps


@pytest.mark.parametrize("source", [[], "[]", "()", "(->)", "; nothing", '(recipe "none")'])
def test_empty_chains(source):
    assert read_chain(source).steps == []


@pytest.mark.parametrize("name", EFFECTS)
def test_a_bare_effect_is_ready_for_the_graph(name):
    op = Effects(read_chain(f"({name})").steps)
    assert op.results(*[Shape(3)] * op.arity) == {"": Shape(3)}
    assert set(op.value_names) <= {"t", "frame_num"}
    assert read_chain(f'{{"op": "{name}"}}').steps == read_chain(f"(-> {name})").steps == op.chain


def test_a_default_follows_its_sibling_and_a_value_does_not():
    assert read_chain("(flip :vertical up)").steps[0]["horizontal"] == ["up", 0.5, "le()"]
    assert read_chain("(flip :vertical 1 :horizontal vertical)").steps[0]["horizontal"] == ["vertical"]


def test_places_of_named_values():
    text = '(-> (zoom :amount my-gain)\n    (rotate :angle "width +\n  spin * my_gain"))'
    assert read_chain(text).places == {"my_gain": "line 1, column 19", "spin": "line 3, column 3"}
    assert read_chain(DICTS).places == {"t": "effect 1, `angle`, column 1"}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        *[("(+ 1 2 t)", 6), ("(- 10 1 t)", 6), ("(- t)", -3), ("(/ 12 t 2)", 2), ("(* t)", 3)],
        *[("(min 5 t 4)", 3), ("(max 1 2 t)", 3), ("(and 1 t 0)", 0), ("(or 0 0 t)", 1), ("(not t)", 0)],
        *[("(if (= t 3) true false)", 1), ("(not= t 3)", 0), ("(clamp t 0 2)", 2), ('(+ 1 "t * 2")', 7)],
        *[("(mod -1 t)", 2), ("(mod 1 -3)", -2), ("(fmod -1 t)", -1), ('"-1 % t"', -1)],
        *[("(round 2.5)", 3), ("(round -0.5)", -1), ("(floor -0.5)", -1), ("(ceil 0.5)", 1)],
        *[('"1 - 2 - t"', -4), ('"1 + 2 * t"', 7), ('"-t ** 2"', -9), ('"2 ** t ** 2"', 512)],
        *[('"2 ** -1"', 0.5), ('"t / 2"', 1.5), ('"(float)t / 2.f"', 1.5), ('"1e1f+.5"', 10.5)],
        *[('"1 || 0 && 0"', 1), ('"!t + 1"', 1), ('"1 < t == 1"', 1), ('"t < 1 ? 1 : t <= 3 ? 2 : 3"', 2)],
        *[('"cosf(M_PI)"', -1), ('"sin(pi / 2)"', 1), ('"fabs(-t) + fabsf(-1)"', 4), ('"powf(t, 2)"', 9)],
        *[('"fmodf(7, t)"', 1), ('"fminf(t, 1) + fmaxf(t, 1)"', 4), ('"logf(expf(sqrtf(t * t)))"', 3)],
        *[("(log (- t 3))", math.nan), ("(sqrt (- t))", math.nan), ("(pow (- t 3) -1)", math.nan)],
        *[("(exp (* t 30))", math.inf), ("(- 16777217 16777216)", 0), ("(if t 1 (log (- t)))", 1)],
    ],
)
def test_expressions(expression, expected):
    assert value_of(expression, t=3) == pytest.approx(expected, nan_ok=True)


SUMS = st.recursive(
    st.sampled_from(["t", "1", "2", "0.5"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*"), inner)
        | st.builds(str.format, st.sampled_from(["({})", "-{}", "abs({})", "{} / 4", "({}) ** 2"]), inner)
        | st.builds("max({}, {})".format, inner, inner)
    ),
    max_leaves=8,
)


@given(SUMS)
def test_infix_arithmetic_agrees_with_python(text):
    assert value_of(f'"{text}"', t=1.5) == pytest.approx(eval(text, {"t": 1.5}))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("(->\n  (rotat))", "line 2, column 4: `rotat` is no effect; did you mean `rotate`?"),
        ("(rotate :angel 1)", "column 9: `angel` is no parameter of rotate; did you mean `angle`?"),
        ("(zoom :factor 2)", "`factor` is no parameter of zoom; choose from amount, center_x"),
        ('(rotate :angle "1 + cso(t)")', "column 21: `cso` is no function; did you mean `cos`?"),
        ("(rotate :angle (sni t))", "column 17: `sni` is no function; did you mean `sin`?"),
        ("(rotate :center-x 1 {:center_x 2})", "column 22: `center_x` is given twice"),
        ('[{"op": "zoom", "amount": 1, "amount": 2}]', "effect 1: `amount` is given twice"),
        ("(rotate :angle)", "column 9: `:angle` needs a value"),
        ("(rotate 30)", "column 9: expected a parameter's name"),
        ("(rotate (* t 3))", "needs its parameter's name"),
        ("(rotate :angle (t * 3))", "the operator comes first"),
        ("(rotate :angle t*3)", "write arithmetic as"),
        ("(rotate :angle (+ 1,5 2))", "decimal point"),
        ("(rotate :angle 30deg)", "has no unit"),
        ("(rotate :angle sin)", "`sin` is a function"),
        ("(rotate :angle depth)", "cannot be called `depth`"),
        ("(rotate :angle (if t 1))", "`if` takes 3 arguments, not 2"),
        ('(rotate :angle "min()")', "`min` takes 1 or more arguments, not 0"),
        ('(rotate :angle "t ^ 2")', "column 19: expected an operator, but found `^`; write a power"),
        ('(rotate :angle "(t")', "column 19: expected an operator or `)`"),
        ('(rotate :angle "0 < t < 1")', "column 23: comparisons do not chain"),
        ('(rotate :angle "t)', "column 16: this string is never closed"),
        ("(-> (invert)", "column 1: this `(` is never closed"),
        ("(invert))", "column 9: this `)` closes nothing"),
        ("(invert]", "column 8: the `(` at line 1, column 1 needs `)`"),
        ("(-> (invert) (source))", "one `source`, which comes first"),
        ('(-> (invert) (blend (source "b")))', "the second picture is given as `other`"),
        ("(effect)", "`effect` needs a name"),
        *[(f"({form} a 1)", f"`{form}` is not supported") for form in ("def", "let", "fn", "blur", "echo")],
        *[(f"(zoom :amount ({form} a))", f"`{form}` is not supported") for form in ("bind", "cond", "let")],
        *[(f"(zoom :amount {zero})", "divides by `amount`") for zero in ("0", "-1e-50", "(- 2 2)", "false")],
        *[(f"(rotate :angle {bad})", "finite") for bad in ("nan", "1e39", '"t + 1 / 0"', "(exp 99)")],
        ([{"op": "rotate", "angle": 10**400}], "effect 1, `angle`: a number must be finite"),
        ([DICTS[0], {"op": "zoom", "amount": "1 +"}], "effect 2, `amount`, column 4: expected a number"),
        ([{"op": "zoom", "amount": None}], "must be a number, or an expression in a string, not null"),
        ([{"angle": 1}], "effect 1: it needs one `op`"),
        ([DICTS, DICTS], "not a list of chains"),
        ('[{"op": "invert"},\n]', "line 2, column 1: it is not valid JSON (remove the comma"),
        ('[ // mine\n{"op": "invert"}]', "JSON has no comments"),
        (" ", "it is empty"),
        ("invert", "invert: there is no such file; a chain given as text is in brackets"),
        (5, "a chain is text, a path or a list of dicts"),
    ],
)
def test_refusals(source, message):
    assert message in refusal(source)


def test_refusals_name_the_file(tmp_path):
    path = tmp_path / "look.fx"
    for content, message in [(b"\n(rotat)", "line 2"), (b"\x89PNG\r\n\0", "it is not text")]:
        path.write_bytes(content)
        assert refusal(path).startswith(f"{path}: {message}")
    path.write_bytes(b"(invert)" + b" " * (1 << 20))
    assert "1 MiB" in refusal(path)
    assert refusal(tmp_path).startswith(f"{tmp_path}: cannot read")


@pytest.mark.parametrize(
    ("make", "most", "message"),
    [
        (lambda n: "(invert)".ljust(n), 1 << 20, "1 MiB"),
        (lambda n: f"(-> {'(invert)' * n})", 1000, "1,000 effects"),
        (lambda n: [{"op": "invert"}] * n, 1000, "1,000 effects"),
        (lambda n: "(-> " * n + ")" * n, 64, "64 levels"),
        (
            lambda n: f'(invert :amount {"(- " * 63}"{"1||1&&1==1<1+1*abs(" * n}t{")" * n}"{")" * 64}',
            64,
            "64 ",
        ),
        (lambda n: [{"op": "invert", "amount": "-" * n + "t"}], 64, "64 levels"),
        (lambda n: [{"op": "invert", "amount": "t ** " * n + "t"}], 64, "64 levels"),
        (lambda n: [{"op": "invert", "amount": "t ? 1 : " * n + "t"}], 64, "64 levels"),
        (lambda n: [{"op": "invert", "amount": "+".join("t" * n)}], MAX_TERMS // 2, "20,000 terms"),
        (lambda n: f"(invert :amount (+ {'t ' * n}))", MAX_TERMS // 2, "20,000 terms"),
        (lambda n: f"(invert :amount (+ {' '.join(f'v{k}' for k in range(n))}))", 256, "256 named values"),
    ],
)
def test_limits(make, most, message):
    assert Effects(read_chain(make(most)).steps).results(Shape(3))
    assert message in refusal(make(most + 1))


@pytest.mark.parametrize(
    ("start", "piece", "end"),
    [
        ("", "(", ""),
        ("", "[", '{"a"'),
        ("(", "a ", ")"),
        ("(zoom :amount ", "1", "x)"),
        ("[", '{"a":1},', "1]"),
    ],
)
def test_a_mebibyte_of_nonsense_is_refused_quickly(start, piece, end):
    began = time.process_time()
    assert len(refusal(start + piece * (1_000_000 // len(piece)) + end)) < 300
    assert time.process_time() - began < 2


WORDS = re.findall(r"[()]|[^\s()]+", TEXT) + list('[]{}",;?:!-') + ["effect", "recipe", "source", ":op", "if"]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(WORDS), max_size=12).map(lambda words: f"({' '.join(words)})")
    | st.text("t1.ef+-*/%<=!&|?:(), ", max_size=12).map(lambda text: [{"op": "zoom", "amount": text}])
    | (damaged(TEXT.encode()) | damaged(json.dumps(DICTS).encode())).map(lambda raw: raw.decode("latin-1"))
)
def test_anything_is_a_sound_chain_or_a_refusal(source):
    steps = []
    with suppress(d4r.InputError):
        steps = read_chain(source).steps
    op = Effects(steps)
    assert op.results(*[Shape(3)] * op.arity) == {"": Shape(3)}
