"""Makes small temporal packages: preset M without its ten layers, with few distinct weights.

    python make_temporal_packages.py

They are named after the format that the d4r at hand writes. Those of format 1 came from release 6ec915e,
and so did their results. `trained` has the form that training/ gives its weights, and `captured` has not.
"""

from dataclasses import replace

import numpy as np

import d4r
from d4r.formats import package
from d4r.graph import Graph, TokenExpand, TokenMerge
from d4r.testing.temporal_suite import without_layers

SIZE = 64


def frames():
    """A box moves before a backdrop that moves otherwise."""
    y, x = np.mgrid[:SIZE, :SIZE]
    for number in range(2):
        is_box = (abs(x - 30 - 3 * number) < 12) & (abs(y - 30) < 10)
        yield {
            "color": np.dstack([(x + y * step) % 7 / 7 + is_box for step in (1, 2, 3)]).astype(np.float16),
            "motion": np.where(is_box[..., None], (-3, 0), (1, 0.5)).astype(np.float16),
            "depth": np.where(is_box, 0.8, 0.2).astype(np.float32),
        }


def corner_of_the_box(model, **settings):
    with d4r.Engine(model, "cpu") as engine:
        return [engine.run(**each, **settings) for each in frames()][1][32:48, 32:48]


def made(name):
    random, model = np.random.default_rng(0), without_layers()
    first, last = (random.choice(np.float32([-0.25, 0.25]), shape) for shape in ((4, 32, 64), (64, 80)))
    dither = np.tile(random.integers(0, 1 << 16, (16, 16)), (8, 1, 1))
    if name == "trained":
        first[:, [10, 11, 14, 15, 18, 19, 22, 23, 26, 27, 30, 31]] = 0
        dither = random.permuted(np.tile(np.arange(256), (8, 1)), axis=1).reshape(8, 16, 16) * 256
    ops = {node.name: node.op for node in model.graph.nodes}
    ops["features"] = replace(ops["features"], dither=dither.astype(np.float32))
    ops["enc0"] = TokenMerge(first.reshape(128, 64), np.zeros(64, np.float32))
    ops["dec0"] = TokenExpand(last, np.zeros(80, np.float32))
    graph = Graph(replace(node, op=ops[node.name]) for node in model.graph.nodes)
    return replace(model, name="small", licence="MIT", graph=graph, extras={"note": b"kept"})


if __name__ == "__main__":
    from pathlib import Path

    models, version = {name: made(name) for name in ("trained", "captured")}, package.FORMAT_VERSION
    for name, each in models.items():
        package.write(each, Path(f"{name}_v{version}.d4r"))
    results = {name: corner_of_the_box(each) for name, each in models.items()}
    np.savez_compressed(f"temporal_v{version}_results.npz", **results)
