"""What effects mean, and the ways in which we depart from art-dag's compiler (see docs/effects.md)."""

import colorsys
import inspect
import json
import logging
import re

import numpy as np
import pytest

import d4r
from d4r.graph.signatures import ARITY, EFFECTS
from d4r.networks.effects import with_effects
from d4r_kernels.effects import expressions, library
from d4r_kernels.frame import frame_bytes
from d4r_shaders import Target
from d4r_shaders.ir import UNIFORM_VECTORS
from helpers import ROOT, plan_for

PICTURE = np.random.default_rng(0).integers(1, 256, (18, 26, 3), np.uint8)
FLOATS = (PICTURE / 255).astype(np.float32)
Y, X = np.mgrid[:18, :26].astype(np.float32)
PLACES = np.dstack([X, Y, np.ones_like(X)])
"""After geometry, each pixel holds the place that it read, and 1 if that was inside."""


def apply(chain, image=PICTURE, backend="cpu", **values):
    with d4r.Engine(d4r.load(fx=chain), backend) as engine:
        return engine.run(image, **values)


@pytest.fixture(params=["cpu", "vulkan"])
def run(request):
    return lambda chain, image=PICTURE, **values: apply(chain, image, request.param, **values)


def levels_apart(first, second):
    return np.abs(first.astype(int) - second)


@pytest.mark.parametrize("number", range(8))
def test_goldens(shared, run, number):
    frames = np.load(shared / "golden/effects/frames.npz")
    height, width, _ = frames["input"].shape
    pivot = {"center_x": width / 2, "center_y": height / 2}
    chain = json.loads((shared / "golden/effects/chains.json").read_text())[number]
    chain = [step | pivot if step["op"] in ("rotate", "zoom") else step for step in chain]
    y, x = np.mgrid[:height, :width].astype(np.float32)
    geometry = [step for step in chain if EFFECTS[step["op"]].kind != "colour"]
    x, y, inside = np.moveaxis(apply(geometry, np.dstack([x, y, np.ones_like(x)])), -1, 0)
    # We move a place just past the edge onto it, where the original reads black.
    both = (inside > 0) & (x > 0) & (y > 0) & (x < width - 1) & (y < height - 1)
    assert both.mean() > 0.35
    assert levels_apart(run(chain, frames["input"]), frames[f"output_{number}"])[both].max() <= 1


def test_timed_chains_keep_every_effect_and_refuse_unknown_ones(run):
    assert np.array_equal(run("(-> (rotate :angle (* t 90)) (invert))", t=2), 255 - PICTURE[::-1, ::-1])
    with pytest.raises(d4r.InputError, match="`sparkle` is no effect"):
        run("(-> (rotate :angle t) (sparkle))")


@pytest.mark.parametrize("name", EFFECTS)
def test_every_parameter_may_be_a_number_a_name_or_an_expression(name):
    parameters = list(EFFECTS[name].defaults)
    numbers = {each: 0.625 + 0.125 * at for at, each in enumerate(parameters)}
    other = {"other": FLOATS[::-1]} if EFFECTS[name].takes_other else {}
    fixed = apply([{"op": name, **numbers}], FLOATS, **other)
    timed = [{"op": name, **{each: f"t * {number / 2}" for each, number in numbers.items()}}]
    assert np.array_equal(apply(timed, FLOATS, t=2, **other), fixed)
    with d4r.Engine(d4r.load(fx=[{"op": name, **{each: each for each in parameters}}]), "cpu") as engine:
        assert np.array_equal(engine.run(FLOATS, **numbers, **other), fixed)
        for each in parameters:
            changed = numbers | {each: 3 if each in ("levels", "spacing") else -0.375}
            assert not np.array_equal(engine.run(FLOATS, **changed, **other), fixed), each


@pytest.mark.parametrize("decay", [2, 0.04])
def test_ripple_has_one_formula_about_the_middle_at_full_precision(run, decay):
    radius = np.hypot(X - 12.5, Y - 8.5)
    length = 3 * np.sin(radius / 2.25 - 0.75) * np.exp(-decay * radius / 26)
    expected = np.dstack([X - length * (X - 12.5) / radius, Y - length * (Y - 8.5) / radius])
    found = run(f"(ripple :amplitude 3 :frequency 2.25 :phase t :decay {decay})", PLACES, t=0.75)
    assert np.abs(found[..., :2] - expected)[3:-3, 3:-3].max() < 1e-3


def test_parameters_belong_to_one_effect(run):
    chain = "(-> (rotate :angle (* t 50)) (rotate :angle (* t 130)))"
    assert np.array_equal(run(chain, t=1), PICTURE[::-1, ::-1])


def test_expressions_are_parsed_and_evaluated_in_floating_point(run):
    found = run('(brightness :factor "fabs(-frame_num / 2)")', FLOATS, frame_num=1)
    assert np.abs(found - FLOATS / 2).max() < 1e-6
    with pytest.raises(d4r.InputError, match="column 23: expected an operator, but found `;`"):
        run('(brightness :factor "1; return")')


def test_kernels_are_keyed_on_structure_and_not_on_numbers():
    def keys(chain):
        return list(plan_for(d4r.load(fx=chain).graph, Target(), "f32", "uint8").kernels)

    chain = "(-> (rotate :angle (* t {})) (brightness :factor {}))"
    assert len(keys(chain.format(30, 1.5))) == 1
    assert keys(chain.format(30, 1.5)) == keys(chain.format(0, 1)) == keys(chain.format(7, 7))
    assert keys(chain.format(30, 1.5)) != keys(chain.format(30, "t"))
    assert keys("(blend)") != keys("(sepia)")


@pytest.mark.parametrize("image", [PICTURE, PICTURE[:1, :1], PICTURE.astype(np.uint16) * 251])
def test_an_empty_or_neutral_chain_returns_its_input(run, image):
    neutral = "(-> (rotate) (zoom) (ripple :amplitude 0) (invert :amount 0) (hue_shift) (brightness))"
    assert np.array_equal(run("(->)", image), image) and np.array_equal(run(neutral, image), image)


def test_results_are_rounded_to_nearest(run):
    assert np.array_equal(run("(hue_shift :degrees 360)"), PICTURE)
    assert np.array_equal(run("(brightness :factor 0.999)"), PICTURE)


def test_the_pivot_is_the_true_centre(run):
    assert np.array_equal(run("(rotate :angle 180)"), PICTURE[::-1, ::-1])
    assert np.array_equal(run("(rotate :angle 90)", PICTURE[:, :18]), np.rot90(PICTURE[:, :18], -1))


@pytest.mark.parametrize("degrees", [100, -620, -3500])
def test_hue_has_a_true_modulo(run, degrees):
    hues = [colorsys.rgb_to_hsv(*pixel) for pixel in FLOATS.reshape(-1, 3).tolist()]
    expected = [colorsys.hsv_to_rgb((hue + 100 / 360) % 1, *rest) for hue, *rest in hues]
    assert np.abs(run(f"(hue_shift :degrees {degrees})", FLOATS).reshape(-1, 3) - expected).max() < 1e-4


@pytest.mark.parametrize("chain", ["(zoom :amount {})", "(ripple :frequency {})"])
def test_a_divisor_of_zero_is_refused_or_reads_outside(run, chain):
    with pytest.raises(d4r.InputError, match="cannot be 0"):
        run(chain.format(0))
    assert not run(chain.format("t"), FLOATS, t=0).any()


def test_maps_compose_in_written_order_and_colour_comes_last(run):
    turn, square = "(rotate :angle 90)", PICTURE[:, :18]
    assert np.array_equal(run(f"(-> {turn} (flip))", square), np.rot90(square, -1)[:, ::-1])
    assert np.array_equal(run(f"(-> (flip) {turn})", square), np.rot90(square[:, ::-1], -1))
    assert (run("(-> (invert) (zoom :amount 0.5))")[0] == 255).all()


def test_frames_are_checked_and_converted(run):
    assert np.abs(run("(invert)", FLOATS) - (1 - FLOATS)).max() < 1e-6
    assert np.array_equal(run("(invert)", PICTURE[..., 0]), 255 - PICTURE[..., 0])
    for wrong in (np.zeros((4, 4, 5), np.uint8), PICTURE[:0], PICTURE.astype(np.int64)):
        with pytest.raises(d4r.InputError):
            run("(invert)", wrong)
    with pytest.raises(d4r.InputError, match="other"):
        run("(blend)", other=PICTURE[1:])


@pytest.mark.filterwarnings("error")
def test_blend_runs_and_frames_are_quiet(run, capfd, caplog):
    found = run("(-> (flip) (blend :amount 0.25))", FLOATS, other=FLOATS[::-1])
    assert np.abs(found - (0.75 * FLOATS[:, ::-1] + 0.25 * FLOATS[::-1])).max() < 1e-3
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_kernels_have_the_effects_and_functions_that_the_graph_declares():
    assert expressions.ARITY == ARITY
    assert library.EFFECTS.keys() == EFFECTS.keys()
    for name, (kind, function) in library.EFFECTS.items():
        assert kind == EFFECTS[name].kind
        leading = [None] * (2 if kind == "colour" else 1)
        inspect.signature(function).bind(*leading, **EFFECTS[name].defaults)


def test_the_manual_lists_every_effect_and_parameter():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/effects.md").read_text(), re.MULTILINE))
    for name, effect in EFFECTS.items():
        listed = dict(re.findall(r"`(\w+)` ?([-\d.]*)", re.sub(r"\(.*?\)", "", rows[name])))
        assert listed.keys() == effect.defaults.keys()
        for parameter, default in effect.defaults.items():
            assert isinstance(default[0], str) or float(listed[parameter]) == default[0]


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ("(-> (brightness :factor 4) (brightness :factor 0.25))", (0.8, 0.4, 0.2)),
        ("(color_cycle :speed 0.5 :time (/ 2 3))", (0.2, 0.8, 0.4)),
        ("(grayscale)", (0.4968,) * 3),
        ("(saturation :amount 2)", (1.1032, 0.3032, -0.0968)),
        ("(sepia)", (0.6598, 0.5872, 0.4574)),
        ("(contrast :amount 2)", (1.1, 0.3, -0.1)),
        ("(color_adjust :brightness 0.1 :contrast 2 :saturation 0)", (0.6936,) * 3),
        ("(posterize)", (2 / 3, 1 / 3, 1 / 3)),
        ("(threshold :level 0.49)", (1, 1, 1)),
        ("(scanlines :intensity 0.5)", (0.4, 0.2, 0.1)),
        ("(vignette :radius -1 :strength 0.5)", (0.6, 0.3, 0.15)),
        ("(brightness :factor (log t))", (0, 0, 0)),
    ],
)
def test_colour_formulas_on_one_pixel(chain, expected):
    assert apply(chain, np.float32([[[0.8, 0.4, 0.2]]]))[0, 0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "deviation"), [("noise", 0.1 / 3**0.5), ("film_grain", 0.1 / 6**0.5)])
def test_noise_is_unbiased_repeatable_and_new_in_each_frame(name, deviation):
    grey = np.full((100, 100, 3), 0.5, np.float32)
    first, again, second = (apply(f"({name})", grey, frame_num=number) - grey for number in (0, 0, 1))
    assert np.array_equal(first, again) and abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03
    assert abs(first.mean()) < 0.002 and first.std() == pytest.approx(deviation, rel=0.03)
    assert np.array_equal(first[..., 0], first[..., 1]) == (name == "film_grain")


def test_the_most_named_values_reach_the_device_and_one_more_is_refused():
    model = None
    for chain in range(16):
        names = " ".join(f"v{250 * chain + each}" for each in range(250))
        model = with_effects(
            model, d4r.load(fx=f"(invert :amount (max {names}))").graph.nodes[-1].op.chain, {}
        )
    assert frame_bytes(len(model.graph.value_names)) <= 16 * UNIFORM_VECTORS
    with d4r.Engine(model, "wgpu") as engine:
        result = engine.run(PICTURE, **{**dict.fromkeys(model.graph.value_names, 0), "v3999": 1})
    np.testing.assert_array_equal(result, 255 - PICTURE)
    with pytest.raises(d4r.InputError, match="4000 named values, not 4001"):
        with_effects(model, d4r.load(fx="(invert :amount more)").graph.nodes[-1].op.chain, {})
