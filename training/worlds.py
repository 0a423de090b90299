"""Random 3D scenes for tracer.py, and where everything in them stands at any time.

Each thing is a cube, a cylinder or a ball from −1 to 1, stretched and turned, and may have a lattice cut out
of it. The world's y is up, and its floor lies at 0. A camera's x runs right, y down and z forward. This is
all NumPy in 64 bits, and only its results go to the device.
"""

import numpy as np
from numpy.random import Generator

Arrays = dict[str, np.ndarray]
ROLES = np.array(["floor", "wall", *["lattice"] * 2, *["rod"] * 3, *["solid"] * 5])
_FORMS = np.array([[0.25, 0.25, 0.25], [1, 0, 1], [1, 1, 1]])
"""Weights of x², y² and z², whose sum is at most 1 within the thing. The cube's take nothing away."""


class _Dice:
    """Gives [scene][thing], or with `each` another length of the second axis."""

    def __init__(self, random: Generator, scenes: int) -> None:
        self.random, self.scenes = random, scenes

    def even(self, low: float, high: float, *each: int) -> np.ndarray:
        return self.random.uniform(low, high, (self.scenes, *(each or [len(ROLES)])))

    def spread(self, low: float, high: float, *each: int) -> np.ndarray:
        return np.exp(self.even(np.log(low), np.log(high), *each))

    def chance(self, share: float, *each: int) -> np.ndarray:
        return self.even(0, 1, *each) < share

    def tint(self, most: float, each: int) -> np.ndarray:
        """[scene][each][3], from white to a strong colour."""
        return 1 - most * self.even(0, 1.4, each, 1).clip(0, 1) * self.even(-0.15, 1, each, 3).clip(0)


def _by_role(**values: np.ndarray | float) -> np.ndarray:
    return sum((role == ROLES) * value for role, value in values.items())


def _draw_things(dice: _Dice, pace: np.ndarray, pixel: np.ndarray) -> Arrays:
    """`pace` is in units a frame, and `pixel` is an output pixel's size among the things."""
    even, spread, chance, count = dice.even, dice.spread, dice.chance, len(ROLES)
    is_loose = ~np.isin(ROLES, ("floor", "wall"))
    bulk, thin = spread(0.12, 0.7), pixel * spread(0.25, 4)
    wide, tall, deep = (bulk * np.where(chance(0.5), 1, spread(0.35, 1.4)) for _ in range(3))
    size = np.stack(
        [
            _by_role(floor=spread(5, 150), wall=6, lattice=even(0.5, 2), rod=thin, solid=wide),
            _by_role(floor=0.5, wall=even(1, 4), lattice=even(0.4, 1.3), rod=even(0.6, 2.5), solid=tall),
            _by_role(floor=spread(5, 150), wall=0.1, lattice=0.02, rod=thin, solid=deep),
        ],
        -1,
    )
    floats = chance(0.3) * is_loose
    height = _by_role(floor=-0.5, wall=0.5, lattice=0.5, rod=0.5, solid=tall) + floats * even(0, 1)
    is_hidden = chance(_by_role(floor=0.04, wall=0.45, lattice=0.65, rod=0.25, solid=0.12))
    is_hidden |= is_loose & chance(0.2, 1) & chance(0.6)
    is_cut = (ROLES == "lattice") | (ROLES == "solid") & chance(0.06)
    moves = pace * is_loose * chance(0.4, 1) * chance(0.6) * spread(0.3, 1.5)
    beat, tips = spread(0.02, 0.25), is_loose * (floats | (ROLES == "rod") | chance(0.15))
    cells = pixel[..., None] * spread(7, 70, count, 2)
    bars = (pixel[..., None] * spread(0.6, 9, count, 2) / cells).clip(0, 0.6)
    bars[..., 1] *= chance(0.6)
    return {
        "size": size,
        "home": np.stack(
            [
                even(-1.3, 1.3),
                height - 1e3 * is_hidden,
                np.where(ROLES == "wall", even(1.8, 3.5), even(-1.3, 1.3)),
            ],
            -1,
        ),
        "swing": (moves / beat)[..., None] * even(-1, 1, count, 3) * (1, 0.4, 1),
        "beat": beat,
        "phase": even(0, 7),
        "heading": np.where(ROLES == "wall", even(-0.6, 0.6), even(0, 7)) * chance(0.85),
        "spin": moves * chance(0.6) * even(-1, 1) / size.max(-1).clip(0.4),
        "tip": tips * even(-1.6, 1.6) * even(0, 1),
        "form": _FORMS[_by_role(rod=1, solid=dice.random.choice(3, bulk.shape, p=[0.4, 0.2, 0.4]))],
        "cells": size[..., :2] / cells,
        "bars": np.where(is_cut[..., None], bars, 2),
        "is_leafy": is_cut & chance(0.2),
    }


def _draw_surfaces(dice: _Dice, textures: int, pixel: np.ndarray) -> Arrays:
    """The sky comes first, and then the things."""
    count = len(ROLES) + 1
    even, spread, chance = (
        lambda *bounds, roll=roll: roll(*bounds, count) for roll in (dice.even, dice.spread, dice.chance)
    )
    is_sky = np.arange(count) == 0
    is_metal, is_polished = (chance(share) & dice.chance(0.75, 1) & ~is_sky for share in (0.17, 0.3))
    paint = spread(0.15, 0.95)[..., None] * dice.tint(0.95, count)
    # Scenes range from plain paint to photographs everywhere.
    textured, patterned = dice.even(-0.1, 1.3, 1), dice.even(0, 1, 1)
    return {
        "paint": np.where(is_sky[:, None], 1, paint),
        "other": even(0, 0.85)[..., None] ** 2 * dice.tint(0.9, count),
        "texture": dice.random.integers(textures, size=is_metal.shape),
        "texel": pixel * spread(0.6, 5),
        "textured": chance(textured) * even(0.6, 1.2).clip(0, 1),
        "is_blocky": chance(0.08),
        "pattern": chance(patterned) * ~is_sky * even(0.5, 1.4).clip(0, 1),
        "period": pixel * spread(6, 120),
        "is_checked": chance(0.65),
        "is_metal": is_metal,
        "mirror": np.where(is_metal, even(0.6, 1), is_polished * spread(0.03, 0.3)),
        "roughness": chance(0.45) * spread(0.01, 0.25),
        "gloss": (is_metal | is_polished | chance(0.15)) * spread(0.01, 0.3),
        "tightness": spread(15, 2000),
        "glow": (np.arange(count) > 2) * chance(0.04) * spread(1, 40),
    }


def draw(random: Generator, scenes: int, textures: int, pace: float | None = None) -> Arrays:
    """Each array's first axis is the scenes'. `pace`, in output pixels a frame, may be random."""
    dice = _Dice(random, scenes)
    even, spread, chance = (
        lambda *bounds, roll=roll: roll(*bounds, 1) for roll in (dice.even, dice.spread, dice.chance)
    )
    pixel, distance = 1 / spread(28, 110), spread(3.2, 12)
    speed = pixel * (~chance(0.14) * spread(0.35, 18) if pace is None else pace)
    camera, beat = speed * (~chance(0.1) | (pace is not None)), spread(0.015, 0.2)
    is_near, angles = chance(0.35), (even(-0.9, 0.9), spread(0.12, 1), chance(0.15) * even(-0.5, 0.5))
    return (
        _draw_things(dice, speed, pixel)
        | _draw_surfaces(dice, textures, pixel)
        | {
            "focal": distance / pixel,
            "distance": distance,
            "camera_beat": beat,
            "camera_phase": dice.even(0, 7, 7),
            # Bearing, elevation and roll; the logarithm of a factor on the distance; and what is looked at.
            "pose": np.hstack([*angles, 0 * beat, even(-0.5, 0.5), even(0.2, 0.8), even(-0.5, 0.5)]),
            "pose_speed": camera
            * dice.chance([0.7, 0.35, 0.15, 0.4, 0.6, 0.4, 0.4], 7)
            * dice.even(-1, 1, 7),
            "sun_bearing": even(-2.4, 2.4),
            "sun_speed": speed * chance(0.2) * even(-0.7, 0.7),
            "sun_height": even(0.3, 1.3),
            "sun_distance": np.where(is_near, even(2.2, 5), 300),
            "sun_size": chance(0.5) * spread(0.01, 0.15),
            "sun": spread(0.5, 2.5) * dice.tint(0.45, 1)[:, 0],
            "sky": spread(0.04, 0.7) * dice.tint(0.6, 1)[:, 0],
            "crispness": spread(1.5, 12),
            "light": spread(0.05, 20) if pace is None else np.ones_like(beat),
        }
    )


def _turned(angle: np.ndarray, axis: int) -> np.ndarray:
    matrix, (a, b) = np.zeros((*angle.shape, 3, 3)), ((axis + 1) % 3, (axis + 2) % 3)
    matrix[..., axis, axis], matrix[..., a, a], matrix[..., b, b] = 1, np.cos(angle), np.cos(angle)
    matrix[..., b, a], matrix[..., a, b] = np.sin(angle), -np.sin(angle)
    return matrix


def _affine(matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    result = np.zeros((*shift.shape[:-1], 4, 4))
    result[..., :3, :3], result[..., :3, 3], result[..., 3, 3] = matrix, shift, 1
    return result


def _camera(world: Arrays, time: np.ndarray) -> np.ndarray:
    """From its own frame to the world's. It sways within bounds, so that the things stay in view."""
    speed = world["pose_speed"] * (0.6, 0.5, 0.5, 0.5, 1, 0.7, 1)
    reach = np.stack(np.broadcast_arrays(1.0, 0.6 * world["pose"][:, 1], 0.5, 0.25, 1.2, 0.2, 1.2), 1)
    beat = np.maximum(world["camera_beat"], np.abs(speed) / reach)
    pose = world["pose"] + speed / beat * np.sin(beat * time + world["camera_phase"])
    axes = _turned(pose[:, 0], 1) @ _turned(pose[:, 1], 0) @ _turned(np.pi + pose[:, 2], 2)
    return _affine(axes, pose[:, 4:] - world["distance"] * np.exp(pose[:, 3:4]) * axes[..., 2])


def _things(world: Arrays, time: np.ndarray) -> np.ndarray:
    """From each thing's frame to the world's."""
    axes = _turned(world["heading"] + world["spin"] * time, 1) @ _turned(world["tip"], 2)
    sway = np.sin(world["beat"] * time + world["phase"])[..., None]
    return _affine(axes * world["size"][:, :, None], world["home"] + world["swing"] * sway)


def stage(world: Arrays, time: np.ndarray) -> Arrays:
    """What the tracer reads at one time for each scene. The scenes' axis follows a vector's or a matrix's.

    `inward` leads from the world to a thing's frame. `back` gives, for a point in the camera's frame, what
    must be added to reach its place in that frame at the time before.
    """
    time = time[:, None]
    (camera, last_camera), (things, last_things) = (
        (pose(world, time), pose(world, time - 1)) for pose in (_camera, _things)
    )
    inward = np.linalg.inv(things)
    sky = np.broadcast_to(np.eye(4), (len(time), 1, 4, 4))
    moved = np.concatenate([sky, last_things @ inward], 1)
    back = np.linalg.inv(last_camera)[:, None] @ moved @ camera[:, None] - np.eye(4)
    bearing, height = world["sun_bearing"] + world["sun_speed"] * time, world["sun_height"]
    toward = np.hstack([np.cos(height) * np.sin(bearing), np.sin(height), -np.cos(height) * np.cos(bearing)])

    def with_sky(values: np.ndarray) -> np.ndarray:
        return np.concatenate([np.ones_like(values[:, :1]), values], 1)

    of_scenes = {
        "axes": camera[:, :3, :3],
        "eye": camera[:, :3, 3],
        "sun_place": toward * world["sun_distance"],
    }
    of_scenes |= {name: world[name] for name in ("sun", "sky")}
    of_scenes |= {name: world[name][:, 0] for name in ("focal", "sun_size", "crispness", "light")}
    of_things = {"inward": np.concatenate([sky, inward], 1)[..., :3, :], "back": back[..., :3, :].round(9)}
    of_things |= {name: with_sky(world[name]) for name in ("size", "form", "cells", "bars", "is_leafy")}
    of_things |= {name: world[name] for name in _SURFACES}
    return {name: np.moveaxis(each, 0, -1)[..., None] for name, each in of_scenes.items()} | {
        name: np.moveaxis(each, (0, 1), (-2, -1)) for name, each in of_things.items()
    }


_SURFACES = tuple(_draw_surfaces(_Dice(np.random.default_rng(), 1), 1, np.ones((1, 1))))
