"""Path-traces a Mitsuba 3 scene, and lists it in a frames.json for the temporal upscaler.

pip install mitsuba
python examples/render_mitsuba.py room
d4r verify temporal room/frames.json --backend cpu
d4r run room/frames.json --format png

The camera starts as the scene's first sensor, and circles round what it looks at. Other programs can take
frames from `film`, with any scene and any path for the camera.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

try:
    import mitsuba as mi
except ImportError:
    raise SystemExit("this script needs Mitsuba 3: pip install mitsuba") from None

if not mi.variant():
    mi.set_variant("scalar_rgb")  # It needs neither LLVM nor CUDA.

Size = tuple[int, int]
_SKY = 1e6
"""The distance of what a ray meets if it leaves the scene."""


@dataclass(frozen=True)
class Camera:
    to_world: np.ndarray
    """4×4. As in Mitsuba, the camera's x points left, y up and z forward."""
    fov: float
    """From the picture's left edge to its right, in degrees."""
    near: float = 1e-2
    far: float = 1e4

    def sensor(self, size: Size) -> Any:
        film = {"type": "hdrfilm", "width": size[0], "height": size[1], "rfilter": {"type": "box"}}
        lens = {"fov": self.fov, "near_clip": self.near, "far_clip": self.far}
        to_world = mi.ScalarTransform4f(self.to_world.tolist())
        return mi.load_dict({"type": "perspective", "to_world": to_world, "film": film, **lens})

    def project(self, points: np.ndarray, aspect: float) -> tuple[np.ndarray, np.ndarray]:
        """Return places from 0 to 1 across and down the picture, and distances along the camera's axis."""
        local = (points - self.to_world[:3, 3]) @ np.linalg.inv(self.to_world[:3, :3]).T
        distance = local[..., 2:].clip(self.near)
        span = 2 * math.tan(math.radians(self.fov) / 2) / np.array([1, aspect])
        return 0.5 - local[..., :2] / distance / span, distance[..., 0]


def _halton(number: int, base: int) -> float:
    return (number % base + _halton(number // base, base)) / base if number else 0.0


def _trace(
    scene: Any, integrator: Any, sensor: Any, places: np.ndarray, samples: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the light that arrives at each of N×2 places, and the point that it comes from.

    All of a place's paths start along one ray, as a game's do. `mi.render` would spread them over the pixel,
    which blurs away the detail that jitter is there to gather.
    """
    sampler = mi.load_dict({"type": "independent"})
    sampler.seed(seed)
    colours, points, centre = [], [], mi.Point2f(0.5)
    for x, y in places.tolist():
        ray, _ = sensor.sample_ray_differential(0, 0.5, mi.Point2f(x, y), centre)
        hit = scene.ray_intersect_preliminary(ray)
        point, light = ray(hit.t if hit.is_valid() else _SKY), mi.Color3f(0)
        for _ in range(samples):
            light += integrator.sample(scene, sampler, ray)[0]
        colours.append((light.x, light.y, light.z))
        points.append((point.x, point.y, point.z))
    return np.array(colours) / samples, np.array(points)


def film(
    scene: Any,
    camera_at: Callable[[int], Camera],
    render: Size,
    output: Size,
    samples: int = 8,
    truth_samples: int = 0,
    seed: int = 0,
) -> Iterator[dict[str, Any]]:
    """Yield frames without end, as the keywords of `Engine.run`.

    `camera_at` takes a frame's number, from −1 on. With `truth_samples` paths in each output pixel, a frame
    also has its `truth`. The scene itself stays still.
    """
    integrator = scene.integrator() or mi.load_dict({"type": "path", "max_depth": 6})
    pixels = np.dstack(np.meshgrid(*map(np.arange, render))) + 0.5
    aspect, phases = output[0] / output[1], round(8 * math.prod(output) / math.prod(render))
    for number in count():
        camera, jitter = camera_at(number), tuple(_halton(number % phases + 1, base) - 0.5 for base in (2, 3))
        sensor, noise = camera.sensor(output), (seed * 65_537 + number) % (1 << 31)
        traced = _trace(
            scene, integrator, sensor, ((pixels - jitter) / render).reshape(-1, 2), samples, noise
        )
        colour, points = (each.reshape(*render[::-1], 3) for each in traced)
        # Both cameras are free of jitter, and so is the motion.
        (now, distance), (before, _) = (
            each.project(points, aspect) for each in (camera, camera_at(number - 1))
        )
        images = {"color": colour, "motion": (before - now) * render, "depth": camera.near / distance}
        if truth_samples:
            truth = mi.render(scene, sensor=sensor, integrator=integrator, spp=truth_samples, seed=noise)
            images["truth"] = np.array(truth)[..., :3]
        yield {name: np.float32(each) for name, each in images.items()} | {"jitter": jitter}


def orbit(scene: Any, degrees: float) -> Callable[[int], Camera]:
    """Turn the scene's first sensor by so much in each frame, about the point at the middle of its view."""
    if not scene.sensors() or "x_fov" not in (values := mi.traverse(sensor := scene.sensors()[0])):
        raise ValueError('its first sensor must be <sensor type="perspective">; add one')
    start = np.array(sensor.world_transform().matrix, float)
    hit = scene.ray_intersect(sensor.sample_ray(0, 0.5, mi.Point2f(0.5), mi.Point2f(0.5))[0])
    pivot = hit.p if hit.is_valid() else scene.bbox().center() if scene.shapes() else start[:3, 3]
    # Scenes stand along y or z, and the camera's own up tells which.
    up = np.eye(3)[1 + np.abs(start[1:3, 1]).argmax()]

    def camera_at(number: int) -> Camera:
        there = mi.ScalarTransform4f().translate(pivot)
        turn = there.rotate(up.tolist(), degrees * number) @ there.inverse()
        return Camera(np.array(turn.matrix) @ start, values["x_fov"], sensor.near_clip(), sensor.far_clip())

    return camera_at


def room(seed: int = 0) -> dict[str, Any]:
    """For `mi.load_dict`: a tiled floor, a fence, boxes, and balls that are painted or mirror the rest."""
    random, place = np.random.default_rng(seed), mi.ScalarTransform4f

    def colour(low: float, high: float) -> dict[str, Any]:
        return {"type": "rgb", "value": random.uniform(low, high, 3).tolist()}

    def paint(across: float, down: float) -> dict[str, Any]:
        checks = {"color0": colour(0.03, 0.3), "color1": colour(0.5, 0.9)}
        texture = {"type": "checkerboard", "to_uv": place().scale([across, down, 1]), **checks}
        return {"type": "diffuse", "reflectance": texture}

    view = place().look_at([1.5, 3.2, 6], [0, 0.4, 0], [0, 1, 0])
    scene = {
        "type": "scene",
        "integrator": {"type": "path", "max_depth": 3},
        "sensor": {"type": "perspective", "fov": 45, "to_world": view},
        "sun": {
            "type": "directional",
            "direction": [-0.5, -0.8, -0.35],
            "irradiance": colour(2.5, 3),
            "sampling_weight": 8,
        },
        "sky": {"type": "constant", "radiance": {"type": "rgb", "value": [0.1, 0.14, 0.2]}},
        "floor": {
            "type": "rectangle",
            "to_world": place().rotate([1, 0, 0], -90).scale(30),
            "bsdf": paint(40, 40),
        },
    }
    for at in range(5):
        x, z, size = 1.2 * (at - 2), random.uniform(-1, 1.5), random.uniform(0.4, 0.55)
        there = place().translate([x, size, z]).rotate([0, 1, 0], random.uniform(0, 90))
        if at % 2:
            shape = {
                "type": "cube",
                "to_world": there.scale([0.7 * size, size, 0.7 * size]),
                "bsdf": paint(2, 2),
            }
        else:
            finish = {"type": "conductor"} if at == 2 else paint(6, 3)
            shape = {"type": "sphere", "to_world": there.scale(size), "bsdf": finish}
        scene[f"thing_{at}"] = shape
    for at in range(-8, 9):
        ends = {"p0": [0.5 * at, 0, -2], "p1": [0.5 * at + 0.3, 1.8, -2]}
        scene[f"post_{at + 8}"] = {"type": "cylinder", "radius": 0.04, "bsdf": paint(1, 1), **ends}
    return scene


def write_frames(folder: Path, frames: Iterator[dict[str, Any]], output: Size) -> None:
    """Write an EXR file for each image, and then the frames.json."""
    folder.mkdir(parents=True, exist_ok=True)
    channels, listed = {"color": "RGB", "motion": "XY", "depth": "Z", "truth": "RGB"}, []
    for number, frame in enumerate(frames):
        names = {role: f"{role}_{number:04}.exr" for role in channels if role in frame}
        for role, name in names.items():
            pixels = np.ascontiguousarray(np.atleast_3d(frame[role]))
            bitmap = mi.Bitmap(pixels, mi.Bitmap.PixelFormat.MultiChannel, list(channels[role]))
            bitmap.write(str(folder / name))
        names.pop("truth", None)
        listed.append(names | {"jitter": frame["jitter"]})
    (folder / "frames.json").write_text(json.dumps({"output": output, "frames": listed}, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--scene", type=Path, metavar="XML", help="by default, a small room")
    add("--frames", type=int, default=16)
    add("--size", type=int, nargs=2, default=(240, 136), metavar=("WIDTH", "HEIGHT"), help="the render's")
    add("--scale", type=float, default=2, help="from the render's size to the output's")
    add("--samples", type=int, default=8, help="paths for each rendered pixel")
    add("--truth", type=int, default=0, metavar="SAMPLES", help="also render the output, with so many paths")
    add("--turn", type=float, default=0.8, metavar="DEGREES", help="the camera's way in each frame")
    add("--seed", type=int, default=0, help="for the noise and the small room")
    arguments = parser.parse_args()
    if min(arguments.frames, arguments.samples) < 1 or min(arguments.truth, arguments.seed) < 0:
        parser.error("--frames and --samples must be at least 1, and --truth and --seed at least 0")
    if min(arguments.size) < 64 or not 1 <= arguments.scale <= 16384 / max(arguments.size):
        parser.error("--size must be at least 64 64, and --scale from 1 up to an output of 16384 pixels")
    if not math.isfinite(arguments.turn):
        parser.error("--turn must be a finite number")
    render = tuple(arguments.size)
    output = tuple(2 * math.ceil(round(side * arguments.scale) / 2) for side in render)
    try:
        scene = mi.load_file(str(arguments.scene)) if arguments.scene else mi.load_dict(room(arguments.seed))
        if not isinstance(scene, mi.Scene):
            raise ValueError("its outermost tag must be <scene>")
        camera_at = orbit(scene, arguments.turn)
    except (RuntimeError, ValueError) as error:
        parser.error(f"cannot use {arguments.scene}: {error}")
    frames = film(scene, camera_at, render, output, arguments.samples, arguments.truth, arguments.seed)
    try:
        write_frames(arguments.folder, islice(frames, arguments.frames), output)
    except (OSError, RuntimeError) as error:
        parser.error(f"cannot render into {arguments.folder}: {error}")


if __name__ == "__main__":
    main()
