"""The training code: its scenes are true to themselves, and its twin is true to the runtime."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import d4r
import damage
import drawings
import scenes
import twin_frame
import twin_network
from d4r import reference
from d4r.metrics import psnr
from d4r.networks.temporal import preset_of
from pages import LUMA
from picture_network import Upscaler
from train_picture import RECIPES


@pytest.fixture(autouse=True)
def uncompiled_on_the_cpu(monkeypatch):
    monkeypatch.setattr("loop.DEVICE", "cpu")
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


def tensor(image):
    return torch.tensor(np.atleast_3d(image), dtype=torch.float32).permute(2, 0, 1)[:, None]


def pair(values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1)


@settings(max_examples=30)
@given(st.integers(0, 1 << 30))
def test_motion_leads_to_where_the_same_point_was(seed):
    table = scenes.draw_scenes(np.random.default_rng(seed), 1, 1, 200, pace=4).astype(np.float64)
    x, y = np.random.default_rng(0).uniform(-90, 90, (2, 1, 1, 20, 20))
    time = np.full((1, 1, 1, 1), seed % 50.0)
    across, down, _ = scenes.guides_at(np, table, time, x, y)
    (_, top, *now), (_, former, *before) = (
        scenes._hit(np, table, time, x, y),
        scenes._hit(np, table, time - 1, x + across, y + down),
    )
    assert (former >= top).all()  # Only a nearer layer can have hidden it.
    np.testing.assert_allclose(np.array(before)[:, former == top], np.array(now)[:, former == top], atol=1e-6)


def test_the_truth_of_a_still_scene_is_the_mean_of_its_jittered_samples():
    frames = list(islice(scenes.film(3, (48, 48), (48, 48), pace=0, samples=64), 8))
    mean, truth = np.mean([each["color"] for each in frames], axis=0), frames[0]["truth"]
    assert np.abs(mean - truth).mean() < np.abs(frames[0]["color"] - truth).mean() / 2
    assert not frames[3]["motion"].any()


@pytest.mark.parametrize(
    ("output", "is_hdr", "has_fine_motion"),
    [
        ((128, 192), True, False),
        ((96, 144), False, True),
        pytest.param((96, 144), True, False, marks=pytest.mark.full),
        pytest.param((64, 96), False, False, marks=pytest.mark.full),
        pytest.param((96, 144), True, True, marks=pytest.mark.full),
    ],
)
def test_the_twin_gives_the_runtimes_frames(output, is_hdr, has_fine_motion):
    model, render = d4r.load("temporal", ldr=not is_hdr), (64, 96)
    preset, large = preset_of(model), tuple(3 * each // 2 for each in output)
    weights, state = twin_network.weights_of(preset), twin_frame.blank_state(1, render, large)
    films = zip(scenes.film(5, render, output), scenes.film(5, output, output), strict=True)
    with d4r.Engine(model, "cpu", output_size=output) as engine:
        for number, (each, fine) in enumerate(islice(films, 4)):
            each["jitter"] = np.multiply(each["jitter"], 0.97) + 0.004  # Off the ties at texels' edges.
            each["color"] /= 1 if is_hdr else 1 + each["color"]
            expected = engine.run(
                **each | ({"motion": fine["motion"], "depth": None} if has_fine_motion else {})
            )
            exposure = engine.save_state().tensors["previous_exposure"].item() if is_hdr else 1
            noise = tensor(np.tile(preset.dither[number] // 512, (6, 4)))
            each["depth"] = each["depth"] * (-1 if preset.swaps_near_and_far else 1)  # The twin never swaps.
            images = (tensor(each[name]) for name in ("color", "motion", "depth"))
            rest = (pair([exposure]), torch.tensor(number == 0), noise, pair(large), pair([96])[0])
            kinds = (torch.tensor(is_hdr), tensor(fine["motion"]), torch.tensor(has_fine_motion))
            frame = twin_frame.Frame(*images, pair(each["jitter"]), *rest, *kinds)
            result, state = twin_frame.run(weights, frame, state, number % 2)
            ours, theirs = (
                light / (1 + light) for light in (result.numpy(), tensor(expected * exposure).numpy())
            )
            # Codes that flip in one layer spread to the next, so even two GPUs agree no better.
            assert psnr(ours, theirs) > 48


def test_the_twin_rounds_as_the_reference_does():
    values = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(twin_network.fp8(torch.tensor(-values)), reference.round_fp8(-values))


@pytest.mark.parametrize(
    ("recipe", "scale"), [("picture", 2), ("picture", 3), ("picture", 4), ("restore", 1)]
)
def test_the_picture_network_is_packaged_as_it_was_trained(recipe, scale):
    torch.manual_seed(0)
    network, image = Upscaler(RECIPES[recipe].design), np.random.default_rng(0).random((9, 11, 3), np.float32)
    with d4r.Engine(network.as_model(scale), "cpu") as engine:
        expected = network(*[tensor(image).transpose(0, 1)] * 2)[scale][0].permute(1, 2, 0)
        np.testing.assert_allclose(engine.run(image), expected, atol=1e-4)


def test_training_can_go_on_from_the_shipped_weights():
    network, image = (
        Upscaler(RECIPES["picture"].design),
        np.random.default_rng(0).random((9, 11, 3), np.float32),
    )
    models = {scale: d4r.load(name) for scale, name in network.design.names.items()}
    network.take_weights(models)
    for scale, result in network(*[tensor(image).transpose(0, 1)] * 2).items():
        expected = reference.evaluate(models[scale].graph, image)
        np.testing.assert_allclose(result[0].permute(1, 2, 0), expected, atol=1e-4)


@pytest.mark.parametrize("harm", [damage.blurred, damage.noisy, damage.filmed, damage.chain])
def test_damage_neither_moves_nor_dims_a_picture(harm):
    """A network would learn to undo either, and then spoil clean pictures."""
    randoms = [np.random.default_rng(seed) for seed in range(24)]
    clean = np.array([np.asarray(drawings.leaves(each, 64)) // 2 + 64 for each in randoms])
    harmed = np.array(list(map(harm, randoms, clean)), float)
    errors = [np.square(np.roll(harmed, (y - 1, x - 1), (1, 2)) - clean).mean() for y, x in np.ndindex(3, 3)]
    assert np.argmin(errors) == 4 and errors[4] > 0
    assert abs(((harmed - clean) @ LUMA).mean()) < 0.4
