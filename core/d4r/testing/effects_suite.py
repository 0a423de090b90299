"""Holds a backend to the reference for effects and CNN2."""

from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from d4r import reference
from d4r.compiler import Precision
from d4r.engine.engine import Engine
from d4r.errors import AccuracyWarning
from d4r.formats.chains import read_chain
from d4r.graph.signatures import ARITY
from d4r.model import Model
from d4r.networks import cnn2
from d4r.networks.effects import with_effects
from d4r.testing.engines import Engines
from d4r.testing.graphs import alone, compact, picture
from d4r.testing.temporal_suite import without_layers
from d4r.tools.agreement import agreement
from d4r.tools.probes import natural_picture, rendered_frame

CHAINS = {
    "geometry": """(-> (zoom :amount (+ 1 t) :center_x 5) (rotate :angle (* t -700) :center_y 3.5) (flip)
        (ripple :amplitude 3 :frequency 2 :phase (* t 99)) (ripple :amplitude -1 :center_x 7 :center_y 4))""",
    "tones": """(-> (hue_shift :degrees -1000) (brightness :factor gain) (invert) (sepia :amount 0.6)
        (grayscale :amount 0.3) (contrast :amount 1.2) (saturation :amount 1.5) (color_cycle :speed 0.3)
        (color_adjust :brightness 0.1 :contrast 0.8 :saturation 2) (vignette) (scanlines :spacing 3)
        (noise) (film_grain :seed -4) (blend :amount 0.25))""",
    "posterize": "(posterize :levels 5)",
    "threshold": "(threshold :level 0.45)",
}
"""Together, these chains hold every effect."""


def chained(text: Any, model: Model | None = None) -> Model:
    chain = read_chain(text)
    return with_effects(model, chain.steps, chain.places)


def random_cnn2(sizes: tuple[int, ...], **options: Any) -> Model:
    random = np.random.default_rng(0)
    weights = [random.normal(0.03 / k**2, 0.25 / k**2, (4, 12, k, k)).astype(np.float32) for k in sizes]
    return cnn2.build("random", weights, **options)


def _assert_agrees(engine: Engine, image: NDArray[Any], *, has_edges: bool = False, **keywords: Any) -> None:
    graph = engine.model.graph
    wanted = {name: each for name, each in keywords.items() if name in (*graph.inputs, *graph.value_names)}
    actual = engine.run(image, **wanted)
    expected = reference.evaluate(graph, reference.to_unit(image), **wanted)
    found = agreement(actual, expected, engine.precision, has_edges=has_edges)
    assert actual.shape == expected.shape and found.is_same and expected.std() > 0.01, found


class EffectsSuite(Engines):
    @pytest.mark.parametrize(
        ("name", "dtype"),
        [
            *((name, "float32") for name in CHAINS),
            ("geometry", "uint8"),
            ("geometry", "uint16"),
            ("tones", "uint8"),
        ],
    )
    def test_effects(self, name: str, dtype: str) -> None:
        model = chained(CHAINS[name])
        with self.engine(model, "f32") as engine:
            for size, t in (((37, 70), 0.31), ((14, 9), 0.77)):
                image, other = (picture(model.graph, *size, dtype, seed) for seed in range(2))
                has_edges = name != "tones"
                _assert_agrees(engine, image, has_edges=has_edges, other=other, t=t, frame_num=9, gain=0.9)

    def test_expression_functions(self) -> None:
        arguments = [(6, 3, 4), (-7.5, 2, 1), (-2, -3, 0), (0, 0, 1), (2.5, 0.5, 3), (1000.25, 7, 9)]
        names = list(ARITY)
        # Each frame picks one function, so that one kernel serves them all.
        terms: list[str | float] = [0]
        for number, name in enumerate(names):
            terms = ["which", number, "eq()", *"abc"[: ARITY[name]], f"{name}()", *terms, "if()"]
        model = with_effects(None, [{"op": "brightness", "factor": terms}], {})
        white = np.ones((1, 1, 3), np.float32)
        with self.engine(model, "f32") as engine:
            for number, name in enumerate(names):
                for a, b, c in arguments:
                    values: dict[str, Any] = {"which": number, "a": a, "b": b, "c": c}
                    expected = reference.evaluate(model.graph, white, **values)
                    np.testing.assert_allclose(
                        engine.run(white, **values), expected, 2e-5, 1e-6, err_msg=f"{name}{a, b, c}"
                    )

    def test_quarter_turns_and_neutral_chains_are_exact(self) -> None:
        model = chained(
            "(-> (rotate :angle turn) (zoom) (ripple :amplitude 0) (hue_shift :degrees 720) (contrast))"
        )
        with self.engine(model) as engine:
            for dtype in ("uint8", "float32"):
                image = picture(model.graph, 19, 19, dtype)
                for quarters in (0, 1, 2, -5):
                    np.testing.assert_array_equal(
                        engine.run(image, turn=90 * quarters), np.rot90(image, -quarters)
                    )

    def test_effects_follow_an_upscaler_whole_and_in_tiles(self) -> None:
        image = natural_picture(3, 30, 22)
        for text in ("(-> (rotate :angle 20) (vignette))", "(-> (noise) (vignette) (blend))"):
            model = chained(text, compact())
            keywords: dict[str, Any] = {"other": natural_picture(3, 60, 44)} if "blend" in text else {}
            with self.engine(model) as whole, self.engine(model, tile=13) as tiled:
                _assert_agrees(whole, image, has_edges=True, frame_num=0, **keywords)
                np.testing.assert_array_equal(tiled.run(image, **keywords), whole.run(image, **keywords))

    def test_alpha_is_moved_as_the_picture_is(self) -> None:
        model = chained("(-> (rotate :angle 90) (invert))", compact())
        image = picture(model.graph, 21, 21, "uint8")
        alpha = picture(model.graph, 21, 21, "uint8", seed=1)[..., :1]

        def moved(engine: Engine) -> NDArray[Any]:
            frame = engine.submit(engine.prepare(image, masks=[alpha]))
            return np.dstack([frame.result(), *frame.masks()])

        with self.engine(model) as whole, self.engine(model, tile=9) as tiled:
            result = moved(whole)
            np.testing.assert_array_equal(moved(tiled), result)
            np.testing.assert_array_equal(whole.run(image), result[..., :3])
        with Engine(alone(1, lambda net, x: net.resize(x, 2, "bicubic")), "reference") as bicubic:
            np.testing.assert_allclose(result[..., 3:], np.rot90(bicubic.run(alpha), -1), atol=1)

    def test_effects_follow_a_temporal_model(self) -> None:
        frame = rendered_frame(64, 64, 0)
        with self.engine(without_layers(), output_size=(66, 64)) as plain:
            expected = plain.run(**frame)[:, ::-1] * np.array([2, 2, 2, 1], np.float16)
        model = chained("(-> (flip) (brightness :factor gain))", without_layers())
        with self.engine(model, output_size=(66, 64)) as engine:
            np.testing.assert_array_equal(engine.run(**frame, gain=2), expected)

    @pytest.mark.parametrize(
        ("sizes", "options", "precision", "dtype"),
        [
            ((3, 1, 3), {}, "f16", "uint8"),
            ((5, 3), {"profile": "late", "mip_level": 2, "border": "clamp", "blend": 0.7}, "f32", "float32"),
            ((1,), {"mip_level": 3, "network_alpha": True, "activation": "sigmoid"}, "f16", "uint16"),
        ],
    )
    def test_cnn2(
        self, sizes: tuple[int, ...], options: dict[str, Any], precision: Precision, dtype: str
    ) -> None:
        model = random_cnn2(sizes, **options)
        image = picture(model.graph, 45, 38, dtype)
        depth = picture(model.graph, 45, 38, dtype, seed=1)[..., 0] if options else None
        keywords: dict[str, Any] = {} if depth is None else {"depth": depth}
        with self.engine(model, precision) as whole, self.engine(model, precision, tile=7) as tiled:
            _assert_agrees(whole, image, **keywords)
            np.testing.assert_array_equal(tiled.run(image, **keywords), whole.run(image, **keywords))
            _assert_agrees(whole, image[:2, :3])

    def test_an_overflow_within_cnn2_is_redone_in_f32(self) -> None:
        """Red is multiplied by 90,000 and then divided again, so only a bright pixel overflows."""
        weights = np.zeros((4, 4, 12, 1, 1), np.float32)
        weights[:, 0, 0, 0, 0] = 1, 300, 300, 1 / 90_000
        image = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
        with self.engine(cnn2.build("steep", list(weights))) as engine:
            _assert_agrees(engine, image)
            before, image[3, 4] = engine.precision, 255
            with pytest.warns(AccuracyWarning, match="beyond the range of f16"):
                np.testing.assert_array_equal(engine.run(image)[..., 0], image[..., 0])
            assert (before, engine.precision) == ("f16", "f32")
