"""Draws the README's chart from the first table of docs/benchmarks.md.

python scripts/speed_chart.py > docs/images/speed.svg
"""

import re
from pathlib import Path

ROWS = {
    "one frame": "`engine.run(image)`",
    "streamed": "`engine.stream`",
    "on the GPU": "CUDA tensor to CUDA tensor",
}
LEFT, LONGEST, PITCH = 230, 320, 26
FONT = 'font-family="sans-serif" font-size="14"'


def chart() -> str:
    page = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text()
    times = {}
    for name, row in ROWS.items():
        found = re.search(rf"\| {re.escape(row)} \| \**([\d.]+) ms\** \| ([\d.]+) ms", page)
        times |= {f"d4r, {name}": found[1], f"compiled PyTorch, {name}": found[2]}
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
