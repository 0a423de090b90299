"""Preset K's three ways to a frame's exposure."""

import numpy as np

from d4r.graph import FrameValues
from d4r.graph.ops import Floats
from d4r.reference.rounding import cut_f16


def _measure(color: Floats, frame: FrameValues) -> float:
    columns, rows = (
        (2 * np.arange(output // 2) * (render - 1) + output // 2 - 1) // (2 * (output // 2 - 1))
        for render, output in zip(*frame.sizes, strict=True)
    )
    luma = color[rows[:, None], columns, :3] @ np.array([0.25, 0.5, 0.25]) / frame.exposing.pre_exposure
    mean = np.where((luma > 0) & np.isfinite(luma), np.log(luma + 1e-6), 0).mean()
    return float(cut_f16(0.18 / 0.82 * np.exp(-mean))) or 1.0


def k_exposure(color: Floats, previous: Floats, frame: FrameValues) -> Floats:
    exposing = frame.exposing
    if exposing.given:
        return np.array([[[*exposing.given, exposing.given[0] / exposing.factor]]], np.float32)
    before = 0.0 if frame.reset else float(cut_f16(previous[0, 0, 3]))
    if exposing.own is not None:
        value = exposing.own or 1.0
    else:
        value = _measure(color, frame) if frame.reset or frame.number % 2 == 0 else before or 1.0
    return np.array([[[value * exposing.factor, value / (before or value), 1, value]]], np.float32)
