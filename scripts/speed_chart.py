"""Draws the README's chart from the first table of docs/benchmarks.md.

python scripts/speed_chart.py > docs/images/speed.svg
"""

import re
from pathlib import Path

ROWS = {
    "d4r, Vulkan": "**`vulkan`**",
    "PyTorch, compiled": "PyTorch, compiled",
    "PyTorch, eager": "PyTorch, eager",
    "ncnn, Vulkan": "ncnn on Vulkan, with its upload",
    "d4r, WGSL": "`wgpu`",
}
LEFT, LONGEST, PITCH = 140, 400, 26
FONT = 'font-family="sans-serif" font-size="14"'


def chart() -> str:
    page = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text()
    times = {
        name: re.search(rf"\| {re.escape(row)} \| \**([\d.]+) ms", page)[1] for name, row in ROWS.items()
    }
    unit, height = LONGEST / max(map(float, times.values())), PITCH * len(times) + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{height}" {FONT}>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for at, (name, time) in enumerate(times.items()):
        top, length = 8 + PITCH * at, round(float(time) * unit)
        colour = "#1766b5" if name.startswith("d4r") else "#9aa0a6"
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{time} ms</text>',
        ]
    return "\n".join([*lines, "</svg>"])


if __name__ == "__main__":
    print(chart())
