"""Holds a backend to the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from d4r import reference
from d4r.compiler import Precision
from d4r.engine.engine import Engine
from d4r.errors import AccuracyWarning
from d4r.graph import Conv, Pool
from d4r.model import Model
from d4r.testing.cases import CASES
from d4r.testing.conversions_suite import ConversionsSuite
from d4r.testing.effects_suite import EffectsSuite
from d4r.testing.graphs import Sketch, alone, compact, picture, pooling, random_model, stretching
from d4r.testing.preset_k_suite import PresetKSuite
from d4r.testing.stepped_suite import SteppedSuite
from d4r.testing.temporal_suite import TemporalSuite
from d4r.testing.transformer_cases import TRANSFORMER_CASES
from d4r.tools.agreement import agreement
from d4r.tools.timing import measure

# Width and height: one pixel, thinner than a kernel, on a tile's edge, and past several.
_SIZES = [(1, 1), (2, 9), (16, 8), (37, 19), (67, 3)]
_FLAG_BYTES = 32
"""The flag for overflows is cleared and read through staging memory."""
_PRECISIONS = pytest.mark.parametrize("precision", ["f16", "f32"])


def assert_same_picture(engine: Engine, image: NDArray[Any]) -> NDArray[Any]:
    actual: NDArray[Any] = engine.run(image)
    expected = reference.evaluate(engine.model.graph, reference.to_unit(image))
    assert (actual.shape, actual.dtype) == (expected.shape, image.dtype)
    found = agreement(actual, expected, engine.precision)
    assert found.is_same, f"{found} for a picture of shape {image.shape}"
    return actual


class BackendSuite(TemporalSuite, SteppedSuite, PresetKSuite, EffectsSuite, ConversionsSuite):
    """Subclass this as `TestSomething`, and set `backend`. A backend with no device fails."""

    @_PRECISIONS
    @pytest.mark.parametrize("case", CASES)
    def test_operation(self, case: str, precision: Precision) -> None:
        model = CASES[case]()
        with self.engine(model, precision) as engine:
            for size in _SIZES:
                assert_same_picture(engine, picture(model.graph, *size))
            assert engine.precision == precision

    @pytest.mark.parametrize("dtype", ["uint8", "uint16"])
    @pytest.mark.parametrize(
        "case", [name for name in CASES if name.startswith(("compact", "bicubic-3", "conv-wi"))]
    )
    def test_integer_pictures(self, case: str, dtype: str) -> None:
        model = CASES[case]()
        with self.engine(model) as engine:
            for size in _SIZES[1:]:
                assert_same_picture(engine, picture(model.graph, *size, dtype))

    def test_pooling_past_the_edge_of_a_picture_is_no_overflow(self) -> None:
        """Its pixels are written in runs of four, and a window far beyond the last one is empty."""
        model = alone(3, lambda net, x: net.add(Pool("mean", (3, 3)), x))
        with self.engine(model, "f16") as engine:
            assert_same_picture(engine, picture(model.graph, 9, 2, "uint8"))
            assert engine.precision == "f16"

    @pytest.mark.parametrize("seed", range(10))
    def test_random_graph(self, seed: int) -> None:
        model = random_model(seed)
        with self.engine(model, "f32" if seed % 4 == 3 else "f16") as engine:
            dtype = ("float32", "uint8", "uint16")[seed % 3]
            assert_same_picture(engine, picture(model.graph, 11 + seed % 16, 23 - seed % 16, dtype, seed))

    @pytest.mark.parametrize("dtype", ["uint8", "uint16"])
    def test_every_code_survives_a_round_trip(self, dtype: str) -> None:
        codes = np.arange(np.iinfo(dtype).max + 1).astype(dtype).reshape(16, -1)
        with self.engine(alone(1, lambda net, x: net.resize(x, 1))) as engine:
            np.testing.assert_array_equal(engine.run(codes), codes)

    def test_floats_are_not_clamped(self) -> None:
        model = compact()
        with self.engine(model, "f32") as engine:
            result = assert_same_picture(engine, picture(model.graph, 9, 9) * 8 - 4)
        assert result.min() < -1 and result.max() > 2

    def test_f16_is_stored_rounded_to_nearest_even(self) -> None:
        """Every finite f16, the ties between them, and the floats on either side of each tie."""
        halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
        ties = (halves[:-1] + halves[1:]) / 2
        values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        values = values[(values == 0) | (values >= 2.0**-14)]  # Devices may flush subnormals.
        image = np.resize(np.concatenate([values, -values]), (500, 500))
        # The resize is stored, because a pooling follows. Neither changes anything.
        model = alone(1, lambda net, x: net.add(Pool("max", (1, 1)), net.resize(x, 1)))
        with self.engine(model) as engine:
            np.testing.assert_array_equal(engine.run(image), image.astype(np.float16).astype(np.float32))

    @pytest.mark.parametrize(
        "case",
        [
            "compact-x3",
            "bicubic-of-features",
            "u-net",
            "growing",
            "distilling",
            "spatial-gate",
            "repeating",
            *(each for each in TRANSFORMER_CASES if each != "places"),
        ],
    )
    def test_tiled_equals_untiled(self, case: str) -> None:
        model = CASES[case]()
        image = picture(model.graph, 53, 41)
        with self.engine(model) as whole, self.engine(model, tile=13) as tiled:
            np.testing.assert_array_equal(tiled.run(image), whole.run(image))

    @pytest.mark.parametrize("network", [pooling, stretching])
    def test_what_looks_at_the_whole_picture_is_cut_exactly(self, network: Callable[[], Model]) -> None:
        model = network()
        image = picture(model.graph, 150, 131, "uint8")
        with self.engine(model) as whole, self.engine(model, tile=50) as tiled:
            expected = assert_same_picture(whole, image)
            np.testing.assert_array_equal(tiled.run(image), expected)
            memory = whole.compile(whole.prepare(image)).device_bytes // 3
        with self.engine(model, backend=(backend := self.guarded()), memory=memory) as tight:
            np.testing.assert_array_equal(tight.run(image), expected)
            assert tight.compile(tight.prepare(image)).boundaries or network is stretching
        assert backend.peak_bytes <= memory

    def test_float16_pictures(self) -> None:
        model = compact()
        image = picture(model.graph, 37, 19, "float16")
        with self.engine(model) as whole, self.engine(model, tile=13) as tiled:
            np.testing.assert_array_equal(tiled.run(image), assert_same_picture(whole, image))

    @pytest.mark.parametrize("limit", [{"binding_size": 40_000}, {"grid_size": 8}], ids=["buffer", "grid"])
    def test_pictures_past_a_device_limit_are_tiled(self, limit: dict[str, int]) -> None:
        model = compact()
        image = picture(model.graph, 140, 75, "uint8")
        with self.engine(model) as whole, self.engine(model, backend=self.guarded(**limit)) as limited:
            np.testing.assert_array_equal(limited.run(image), whole.run(image))

    @pytest.mark.parametrize("hider", ["relu", "sigmoid", "max"])
    def test_an_overflow_of_f16_is_redone_in_f32(self, hider: str) -> None:
        """One value overflows to −∞, before a function that would make that look like any low value."""
        net = Sketch(1)
        large = net.apply("mul", net.input, constant=-70_000)
        small = net.apply(
            "add", net.add(Conv(np.full((1, 1, 1, 1), 2.0**-14, np.float32)), large), constant=5
        )
        net.apply(hider, small, constant=0 if hider == "max" else None)
        safe = np.full((5, 6, 1), 100, np.uint8)
        unsafe = safe.copy()
        unsafe[3, 4] = 255
        with self.engine(net.model()) as engine:
            assert_same_picture(engine, safe)
            before = engine.precision
            with pytest.warns(AccuracyWarning, match="beyond the range of f16"):
                assert_same_picture(engine, unsafe)
            assert (before, engine.precision) == ("f16", "f32")

    def test_an_overflow_under_auto_leaves_the_other_stages_in_f16(self) -> None:
        net = Sketch(1)
        large = net.add(Conv(np.full((1, 1, 1, 1), 2.0**12, np.float32)), net.input)
        net.add(Conv(np.full((1, 1, 1, 1), 2.0**-12, np.float32)), large)
        image = np.full((5, 70, 1), 0.5, np.float32)
        image[4, 68] = 32
        with self.engine(net.model(), "auto") as engine:
            with pytest.warns(AccuracyWarning, match="the stages that need it"):
                np.testing.assert_array_equal(engine.run(image), image)
            np.testing.assert_array_equal(engine.run(image), image)
            assert engine.precision == "f16"

    def test_the_memory_budget_is_kept(self) -> None:
        model, backend = compact(), self.guarded()
        with self.engine(model, backend=backend, memory=150_000) as engine:
            assert_same_picture(engine, picture(model.graph, 90, 70, "uint8"))
        assert 0 < backend.peak_bytes <= 150_000

    def test_a_rerun_is_identical_and_only_replays(self) -> None:
        model, backend = compact(), self.guarded()
        image, other = (picture(model.graph, 33, 17, seed=seed) for seed in range(2))
        with self.engine(model, backend=backend) as engine:
            first = engine.run(image).copy()  # A result that is kept would keep its pinned memory too.
            before = (backend.allocations, backend.recordings)
            assert_same_picture(engine, other)
            np.testing.assert_array_equal(engine.run(image), first)
            assert (backend.allocations, backend.recordings) == before

    def test_a_steady_frame_is_copied_at_most_once_each_way(self) -> None:
        """Where the device pins, the result is never staged, and nor is an input from `allocate`."""
        model, backend = compact(), self.guarded()
        image = picture(model.graph, 64, 48, "uint8")
        with self.engine(model, backend=backend) as engine:
            expected = engine.run(image).copy()
            given, out = engine.allocate(image.shape), engine.allocate(expected.shape)
            given[...] = image
            for source, target, staged in ((image, None, image.nbytes), (given, out, 0)):
                engine.run(source, out=target)
                before = (backend.allocations, backend.recordings, backend.pins)
                backend.staged_bytes = 0
                np.testing.assert_array_equal(engine.run(source, out=target), expected)
                assert (backend.allocations, backend.recordings, backend.pins) == before
                least = staged if backend.pins else image.nbytes + expected.nbytes
                assert least <= backend.staged_bytes <= least + _FLAG_BYTES

    def test_one_kernel_serves_all_sizes_and_equal_layers(self) -> None:
        model, backend = compact(depth=4), self.guarded()
        with self.engine(model, backend=backend) as engine:
            for size in _SIZES:
                assert_same_picture(engine, picture(model.graph, *size))
        assert sum(kernel.name.startswith("convolve") for kernel in backend.kernels) == 3

    def test_stream_gives_what_run_gives(self) -> None:
        model = compact()
        sizes = [(20, 9)] * 4 + [(7, 30)] * 3
        frames = [picture(model.graph, *size, "uint8", seed) for seed, size in enumerate(sizes)]
        with self.engine(model, tile=16) as engine:
            for result, frame in zip(list(engine.stream(frames)), frames, strict=True):
                np.testing.assert_array_equal(result, engine.run(frame))

    def test_every_stage_gets_a_timestamp(self) -> None:
        with self.engine(compact()) as engine:
            timing = measure(engine, 40, 30, frames=2)
        assert len(timing.stages) == 3
        assert all(stage.milliseconds > 0 for stage in timing.stages)
