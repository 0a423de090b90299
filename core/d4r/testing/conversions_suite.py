"""Holds a backend's resampling and video planes to the reference."""

from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from d4r.engine.engine import Engine
from d4r.engine.frames import Planes
from d4r.graph.conversions import Layout, Yuv
from d4r.testing.engines import Engines
from d4r.testing.graphs import alone, picture

_BT709 = (0.2126, 0.0722)
_WAYS = {
    "420": (Yuv(_BT709, chroma=Layout((2, 2), (False, True))),) * 2,
    "deep": (Yuv(_BT709, 10, True, Layout((1, 2))), Yuv(_BT709, 10, chroma=Layout((2, 2), (True, False)))),
    "rgb": (Yuv(None, full_range=True), Yuv(_BT709, 12)),
}


def random_planes(yuv: Yuv, width: int, height: int) -> Planes:
    down, across = yuv.chroma.steps
    shapes = [(height, width), *[(-(-height // down), -(-width // across))] * 2]
    random = np.random.default_rng(width)
    if yuv.is_float:
        lows = (0, -0.5, -0.5) if yuv.shares else (0, 0, 0)
        planes = (low + random.random(shape) for low, shape in zip(lows, shapes, strict=True))
        return Planes([each.astype(yuv.dtype) for each in planes], yuv)
    return Planes([random.integers(0, 1 << yuv.bits, each).astype(yuv.dtype) for each in shapes], yuv)


def through(engine: Engine, source: Planes, yuv: Yuv, size: tuple[int, int]) -> NDArray[Any]:
    """Return all the result's codes, in a row."""
    target = random_planes(yuv, *size)
    engine.submit(engine.prepare(source, out=target)).result()
    return np.concatenate([each.ravel() for each in target.arrays])


class ConversionsSuite(Engines):
    @pytest.mark.parametrize("wrap", [False, True])
    def test_any_size_whole_and_in_tiles(self, wrap: bool) -> None:
        model = alone(3, lambda net, x: net.resize(x, 2))
        image = picture(model.graph, 53, 41)
        for size in ((79, 61), (130, 9), (1, 1)):
            options: dict[str, Any] = {"output_size": size, "wrap": wrap}
            with self.engine(model, **options) as whole, self.engine(model, tile=13, **options) as tiled:
                result = whole.run(image)
                np.testing.assert_array_equal(tiled.run(image), result)
            with Engine(model, "reference", **options) as reference:
                np.testing.assert_allclose(result, reference.run(image), atol=1e-5)

    @pytest.mark.parametrize("way", _WAYS)
    def test_planes_whole_and_in_tiles(self, way: str) -> None:
        model, (given, wanted) = alone(3, lambda net, x: net.resize(x, 3)), _WAYS[way]
        with (
            self.engine(model) as whole,
            self.engine(model, tile=9) as tiled,
            Engine(model, "reference") as reference,
        ):
            for old, new in (((37, 23), (111, 69)), ((2, 2), (6, 6)), ((40, 31), (57, 46))):
                source = random_planes(given, *old)
                result = through(whole, source, wanted, new)
                np.testing.assert_array_equal(through(tiled, source, wanted, new), result)
                np.testing.assert_allclose(result, through(reference, source, wanted, new), atol=1)
                assert result.max() < 1 << wanted.bits

    def test_planes_of_floats_with_a_mask(self) -> None:
        model = alone(3, lambda net, x: net.resize(x, 2))
        halves = Yuv(_BT709, 16, chroma=Layout((2, 1)), is_float=True)
        source, results = random_planes(halves, 37, 23), []
        with self.engine(model) as engine, Engine(model, "reference") as reference:
            for runner in (engine, reference):
                target = random_planes(halves._replace(bits=32), 57, 46)
                frame = runner.prepare(source, out=target, masks=[source.arrays[0].astype(np.float32)])
                runner.submit(frame).result()
                results.append(np.concatenate([each.ravel() for each in (*target.arrays, *frame.masks())]))
                assert target.arrays[1].min() < -0.4
        np.testing.assert_allclose(results[0], results[1], atol=1e-5)
