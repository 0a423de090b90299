import json
import math

import numpy as np
import pytest

from d4r import metrics
from d4r.media.pictures import Bitmap, read_picture, write_picture
from helpers import ROOT, d4r_command

PHOTO = read_picture(ROOT / "examples/chelsea.png").colour


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def compare(folder, a, b, *options):
    for name, each in (("a.png", a), ("b.png", b)):
        write_picture(folder / name, each if isinstance(each, Bitmap) else Bitmap(each))
    done = d4r_command("compare", "a.png", "b.png", "--json", *options)
    return done, json.loads(done.stdout or "{}", parse_constant=pytest.fail)


def test_figures_match_scikit_images(folder):
    """Its SSIM with gaussian_weights=True and use_sample_covariance=False, and its rgb2ycbcr."""
    _, found = compare(folder, PHOTO, PHOTO // 16 * 16, "--shave", 4)
    expected = {
        "psnr": 29.236139,
        "ssim": 0.895536,
        "luma_psnr": 31.291120,
        "luma_ssim": 0.959672,
        "largest_error": 15 / 255,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_the_same_picture_at_another_depth_is_equal(folder):
    done, found = compare(folder, PHOTO, PHOTO.astype(np.uint16) * 257, "--min-psnr", 100, "-o", "d.png")
    assert (done.returncode, found["psnr"], found["ssim"], found["largest_error"]) == (0, "Infinity", 1, 0)
    assert not read_picture(folder / "d.png").colour.any()
    assert "inf dB" in d4r_command("compare", "a.png", "b.png").stdout


def test_shave_difference_and_threshold(folder):
    plain = np.full((9, 12, 3), 100, np.uint8)
    marked = plain.copy()
    marked[0, 0, 1], marked[8, 5, 2] = 140, 90
    done, found = compare(folder, plain[..., :1], marked, "--shave", 1, "-o", "d.png", "--min-psnr", 50)
    assert (done.returncode, found["luma_psnr"], found["ssim"]) == (1, "Infinity", None)
    assert found["psnr"] == pytest.approx(10 * math.log10(255**2 * plain.size / (40**2 + 10**2)))
    drawn = read_picture(folder / "d.png").colour[..., 0]
    assert (drawn[0, 0], drawn[8, 5], np.count_nonzero(drawn)) == (255, 64, 2)


def test_alpha_is_compared_too(folder):
    _, found = compare(folder, PHOTO, Bitmap(PHOTO, np.full_like(PHOTO[..., :1], 204)))
    assert (found["largest_error"], found["largest_alpha_error"]) == (0, pytest.approx(0.2))


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (PHOTO[1:], [], "a.png is 451×300 and b.png is 451×299"),
        (PHOTO, ["--shave", 150], "leaves nothing"),
        (PHOTO, ["-o", "b.png", "--overwrite"], "also an input"),
    ],
)
def test_bad_usage(folder, other, options, message):
    done, found = compare(folder, PHOTO, other, *options)
    assert (done.returncode, found) == (2, {}) and message in done.stderr


def test_a_nan_is_never_close():
    a = np.zeros((12, 12, 1), np.float32)
    b = a.copy()
    b[3, 4] = np.nan
    assert math.isnan(metrics.psnr(a, b)) and math.isnan(metrics.ssim(a, b))
    assert metrics.pixel_errors(a, b)[3, 4] == math.inf
