"""Holds a backend to the reference for the stages round preset K's layers."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from d4r.testing.engines import Engines
from d4r.testing.random_preset_k import random_tables, short_preset_k
from d4r.testing.temporal_suite import assert_all_agree, with_large_motion
from d4r.tools.probes import rendered_frame
from d4r.tools.verify_temporal import judge_frames


def _awkward_frames(output: tuple[int, int]) -> list[dict[str, Any]]:
    """The render size changes up to the output's, and so do the exposure and the motion's convention."""
    frames = [rendered_frame(*size, at) for at, size in enumerate([(128, 130), (171, 97), output])]
    for each in frames:
        each["color"][40:60, 30:70, :3] *= 4000
    frames[1] |= {"motion_scale": (-1.5, 2.0), "motion_offset": (0.25, -0.5), "depth_inverted": False}
    frames[1] |= {"exposure": 9.0, "pre_exposure": 2.0, "sharpness": 0.6}
    frames[1]["color"][30, 20:24, 0] = np.inf, 60000, -5, np.nan
    frames[1]["motion"][70, 40:43] = (np.nan, 1), (-np.inf, np.inf), (900, -900)
    frames[1]["depth"][80, 50:52] = np.nan, np.inf
    frames[2] |= {"color_exposure": 3.0, "history_exposure_ratio": 0.7, "network_exposure_scale": 1.5}
    return frames


class PresetKSuite(Engines):
    @pytest.mark.parametrize("light", ["hdr", "ldr"])
    def test_preset_k_stages(self, light: str) -> None:
        """The LDR model has one table, with steep filters, and motion of the output's size at the end."""
        output = (259, 262) if light == "hdr" else (256, 272)
        model, frames = short_preset_k(), _awkward_frames(output)
        if light == "ldr":
            model = short_preset_k(hdr=False, tables=random_tables(count=1, steepest=2.5))
            frames.append(with_large_motion(rendered_frame(3, 1, 3), output))
        with self.engine(model, output_size=output) as engine:
            assert_all_agree(list(judge_frames(engine, frames)))

    def test_preset_k_keeps_its_history_and_its_buffers_at_any_render_size(self) -> None:
        backend = self.guarded()
        frames = [rendered_frame(*size, 0) for size in [(200, 180), (200, 180), (90, 64), (190, 171)]]
        with self.engine(short_preset_k(), backend=backend, output_size=(256, 257)) as engine:
            counts = [(engine.run(**each), backend.allocations)[1] for each in frames[:3]]
            state = engine.save_state()
            before = backend.allocations
            continued = engine.run(**frames[3])
            assert len(set(counts)) == 1 and backend.allocations == before

            engine.restore_state(state)
            after_reset = engine.run(**frames[3], reset=True)
            engine.restore_state(state)
            np.testing.assert_array_equal(engine.run(**frames[3]), continued)
            spoilt = {name: np.full_like(each, np.nan) for name, each in state.tensors.items()}
            engine.restore_state(replace(state, tensors=spoilt))
            np.testing.assert_array_equal(engine.run(**frames[3], reset=True), after_reset)
        assert np.isfinite(continued).all() and (continued != after_reset).mean() > 0.3
