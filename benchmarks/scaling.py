"""Shows whether GPU time grows in step with the pixels, from 360p to 4K.

python benchmarks/scaling.py picture temporal realesr-animevideov3.pth
"""

import argparse

import d4r
from reporting import report, time_d4r

SIZES = ((640, 360), (960, 540), (1280, 720), (1920, 1080), (2560, 1440), (3840, 2160))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--frames", type=int, default=30)
    arguments = parser.parse_args()
    for model in map(d4r.load, arguments.models):
        for width, height in SIZES:
            try:
                timing = time_d4r(model, (width, height), arguments.frames, arguments.backend)
            except d4r.InputError as error:  # A temporal model is not tiled, and may not fit.
                print(f"{model.name}, {width}×{height}: not measured: {error}")
                continue
            each = timing.gpu_milliseconds * 1e6 / (width * height)
            note = f"{each:.2f} ms a megapixel, tiles: {timing.tiles}"
            report(f"{model.name}, {width}×{height}", timing.gpu_milliseconds, "ms", note=note)


if __name__ == "__main__":
    main()
