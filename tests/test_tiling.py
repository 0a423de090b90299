"""A result never depends on how its frame was cut, and cutting it costs little."""

import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import d4r
from d4r.compiler import Limits, tiler
from d4r.compiler.link import link
from d4r.compiler.tiling import Ruler
from d4r.graph.conversions import Layout, Yuv
from d4r.plugin import model_from_weights
from d4r.reference import windows
from d4r.testing.cases import CASES
from d4r.testing.conversions_suite import random_planes
from d4r.testing.effects_suite import chained, random_cnn2
from d4r.testing.graphs import alone, compact, picture, pooling, random_model, stretching
from d4r.testing.guard import GuardedBackend
from d4r_vulkan import VulkanBackend
from helpers import TENSOR_CORES, compiled, compiler_for, dispatches, signature_for
from test_architectures import rrdb

CARD = Limits(memory=4 << 30, buffer=2 << 30, grid=65535, flops=2e12)
YUV = Yuv((0.2126, 0.0722), chroma=Layout((2, 2), (False, True)))
AWKWARD = [
    pooling,
    stretching,
    lambda: random_cnn2((3, 1, 3), mip_level=2),
    *(CASES[name] for name in ("u-net", "pools", "attention", "paddings", "resamplings", "unshuffle")),
]


@pytest.fixture(autouse=True)
def multiplied_in_f64(monkeypatch):
    """In f32 the order of BLAS's sums shows, and that depends on the tile's shape."""

    plain = windows._multiplied

    def multiplied(pixels, weight, groups):
        return plain(pixels.astype(np.float64), weight.astype(np.float64), groups).astype(np.float32)

    monkeypatch.setattr(windows, "_multiplied", multiplied)


@contextmanager
def any_segments(seed):
    """Small pictures are cheapest in one segment. Random costs put the boundaries anywhere."""
    choices = random.Random(seed)
    with mock.patch.object(tiler._Search, "_cost", lambda _, each, *__: each.cost * (1 + choices.random())):
        yield


class Job:
    """A random model, size and way to use it."""

    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        model = random_model(seed) if seed % 3 else choose.choice(AWKWARD)()
        self.size = width, height = choose.randint(1, 60), choose.randint(1, 60)
        self.options, self.values = {}, {}
        is_cnn2 = "depth" in model.graph.inputs
        if is_cnn2:
            self.values["depth"] = picture(model.graph, width, height, seed=1)[..., 0]
        elif model.output_channels == 3 and choose.random() < 0.5:
            model = chained(choose.choice(["(rotate :angle 20)", "(-> (noise) (vignette) (blend))"]), model)
            if "other" in model.graph.inputs:
                shape = (height * model.scale, width * model.scale, 3)
                self.values["other"] = np.random.default_rng(2).random(shape, np.float32)
        self.model, self.output = model, (width * model.scale, height * model.scale)
        self.options["wrap"] = not is_cnn2 and choose.random() < 0.3
        if choose.random() < 0.4:
            self.options["output_size"] = self.output = choose.randint(1, 150), choose.randint(1, 150)
        self.is_video = model.input_channels == model.output_channels == 3 and choose.random() < 0.5
        self.has_mask = choose.random() < 0.5

    def results(self, backend, bands=1, **options):
        graph = self.model.graph
        with d4r.Engine(self.model, backend, **self.options, **options) as engine:
            if self.is_video:
                frame = engine.prepare(
                    random_planes(YUV, *self.size), self.values, out=random_planes(YUV, *self.output)
                )
            else:
                image = picture(graph, *self.size)
                frame = engine.prepare(image, self.values, masks=[image[..., 0]] * self.has_mask)
            if graph.is_local and all(axis.is_local for axis in graph.axes):
                frame.signature = frame.signature._replace(bands=bands)
            for each in frame.outputs.values():
                each[...] = 77
            engine.submit(frame).result()
            return np.concatenate([each.ravel() for each in frame.outputs.values()])


@settings(max_examples=35)
@given(st.integers(0, 100_000))
def test_any_cut_of_any_graph_gives_the_whole_pictures_result(seed):
    job = Job(seed)
    expected = job.results("reference")
    with any_segments(seed):
        np.testing.assert_array_equal(job.results("reference", tile=job.random.randint(12, 25)), expected)
        np.testing.assert_array_equal(job.results("reference", job.random.randint(2, 4), tile=25), expected)
    memory = int(np.prod(job.size) * job.model.scale**2 * job.random.uniform(30, 200))
    try:
        np.testing.assert_array_equal(job.results("reference", memory=memory), expected)
    except d4r.InputError as error:
        assert "memory budget" in str(error)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(each, marks=pytest.mark.full) for each in range(2, 12))]
)
def test_any_cut_gives_the_same_bits_on_a_device(seed, monkeypatch):
    """The guard's buffers start as NaN, so a value that no tile wrote would count as an overflow."""
    job, backend = Job(seed), GuardedBackend(VulkanBackend())
    expected = job.results(backend, precision="f16")
    for bands, largest in ((1, 1 << 30), (1, 0), (3, 0)):
        monkeypatch.setattr(tiler, "_LARGEST_TRANSFER", largest)
        with any_segments(seed + bands):
            np.testing.assert_array_equal(job.results(backend, bands, precision="f16", tile=20), expected)


@settings(max_examples=40)
@given(
    st.integers(0, 100_000), st.integers(1, 120), st.integers(1, 120), st.integers(8, 40), st.integers(1, 4)
)
@example(1050, 54, 58, 10, 2)
def test_tiles_write_each_tensor_once_and_read_only_what_their_band_wrote(seed, width, height, tile, bands):
    model = random_model(seed)
    if not all(axis.is_local for axis in model.graph.axes):
        bands = 1
    with d4r.Engine(model, "reference", tile=tile) as engine, any_segments(seed):
        frame = engine.prepare(picture(model.graph, width, height))
        frame.signature = frame.signature._replace(bands=bands)
        tiling = engine.executor.check(frame)
    written = {}
    for cut in tiling.cuts:
        written |= {each: np.zeros((bands, *tiling.size(each)[::-1]), int) for each in cut.writes}
        for part in tiling.parts(cut):
            for each, (x, y) in zip(cut.reads, part.origins, strict=True):
                across, down = each.grid.size(cut.window)
                assert 0 <= x <= tiling.size(each)[0] - across and 0 <= y <= tiling.size(each)[1] - down
                assert each not in written or written[each][part.band, y : y + down, x : x + across].all()
            for each, (_, (across, down), (x, y)) in zip(cut.writes, part.crops, strict=True):
                written[each][part.band, y : y + down, x : x + across] += 1
    assert all(each.max() == 1 for each in written.values())
    (output,) = (counts for each, counts in written.items() if each.name == model.graph.output)
    assert (output.sum(axis=0) == 1).all()


@given(st.integers(1, 300), st.integers(1, 6), st.integers(0, 4), st.integers(0, 4), st.integers(1, 99))
def test_spans_cover_an_axis_once_with_enough_overlap(length, period, before, after, step):
    ruler = Ruler(length, period, before * period, after * period)
    window = ruler.window(step)
    spans = list(ruler.spans(window, 0, length))
    assert [0, *(each.stop for each in spans)] == [*(each.start for each in spans), length]
    assert len(spans) == ruler.count(window) and (length - window) % period == 0
    for origin, start, stop in spans:
        assert origin % period == 0 and 0 <= origin <= max(start - ruler.before, 0)
        assert min(stop + ruler.after, length) <= origin + window <= length


def test_a_mean_is_the_whole_pictures_in_tiles_too():
    model = alone(1, lambda net, x: net.like(net.reduce(net.conv(x, 1), "mean", "y", "x"), x, "nearest"))
    ramp = np.add.outer(np.linspace(0, 0.5, 150), np.linspace(0, 0.5, 230)).astype("f4")
    with d4r.Engine(model, "reference") as whole, d4r.Engine(model, "reference", tile=50) as tiled:
        expected = whole.run(ramp)
        np.testing.assert_array_equal(tiled.run(ramp), expected)
    assert np.ptp(expected) == 0


def test_a_reach_too_long_for_the_budget_is_cut_into_segments():
    model = compact(features=4, depth=60)
    image = picture(model.graph, 150, 150)
    with d4r.Engine(model, "reference") as whole, d4r.Engine(model, "reference", memory=500_000) as tight:
        assert len(tight.executor.check(tight.prepare(image)).cuts) > 1
        np.testing.assert_array_equal(tight.run(image), whole.run(image))


@pytest.mark.parametrize("backend", ["reference", pytest.param("vulkan", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["rlfn_s_x2.pth", "bsrn_s_x4.onnx", "realcugan_se_up4x.param"])
def test_real_networks_that_pool_are_cut_exactly(shared, name, backend):
    model = d4r.load(shared / "models" / name)
    image = picture(model.graph, 23, 83) / 4 + np.linspace(0, 0.7, 83, dtype=np.float32)[:, None, None]
    with d4r.Engine(model, backend) as whole, d4r.Engine(model, backend, tile=42) as tiled, any_segments(0):
        np.testing.assert_array_equal(tiled.run(image), whole.run(image))


def test_what_cannot_be_tiled_to_fit_names_the_limit():
    model = compact()
    with (
        d4r.Engine(model, "cpu", memory=1000) as engine,
        pytest.raises(d4r.InputError, match="memory budget"),
    ):
        engine.run(picture(model.graph, 50, 50))


@pytest.fixture(scope="module")
def esrgan():
    """Compiles RRDBNet ×4 of the real size, with no device."""
    graph = model_from_weights("test", rrdb(blocks=23, width=64, growth=32)).graph
    compiler = compiler_for(TENSOR_CORES)
    return lambda size, limits=CARD: compiled(compiler, signature_for(graph, size), limits)


@pytest.mark.parametrize(
    ("size", "most_work"),
    [((1280, 720), 1.05), ((1920, 1080), 1.05), ((3840, 2160), 1.3), ((12000, 8400), 1.3)],
)
def test_rrdbnet_repeats_little_work_within_4_gib(esrgan, size, most_work):
    plan, executable = esrgan(size)
    whole = sum(each.flops(signature_for(plan.graph, size).sizes) for each in plan.stages)
    work = sum(
        each.flops * max(len(segment.tiles), 1)
        for segment in executable.segments
        for each in dispatches(segment)
    )
    assert executable.device_bytes <= CARD.memory and whole <= work <= most_work * whole
    assert size[0] > 1920 or not executable.boundaries


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"memory": 1e6}, "memory budget of 1 MB"),
        ({"buffer": 1e6}, "bytes in a buffer"),
        ({"flops": 1e3}, "one launch"),
    ],
)
def test_a_hopeless_limit_is_named_after_few_attempts(esrgan, limit, message):
    with (
        mock.patch("d4r.compiler.compiler.link", wraps=link) as linked,
        pytest.raises(d4r.InputError, match=message),
    ):
        esrgan((1920, 1080), CARD._replace(**limit))
    assert linked.call_count <= 3
