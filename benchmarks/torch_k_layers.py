"""Preset K's eleven layers in PyTorch, in f16 with folded gains. It is spared the shifts."""

from collections.abc import Callable, Sequence
from typing import Any

from d4r.graph import WideLayer
from d4r.graph.shapes import GRIDS, Sizes
from d4r.graph.wide_layer import HEAD_RESULTS, WIDE_SIDE
from peers import cuda_milliseconds
from torch_layers import activation, blocks, grid

Tensor = Any


def network(layers: Sequence[WideLayer], device: str) -> Callable[[Tensor], Tensor]:
    import torch

    weights = [
        {name: torch.tensor(array, dtype=torch.half, device=device) for name, array in layer.arrays.items()}
        for layer in layers
    ]

    def block(x: Tensor, w: dict[str, Tensor], is_scored: bool) -> Tensor:
        u = (x * x.float().square().sum(-1, keepdim=True).rsqrt()).half()

        def by_head(name: str) -> Tensor:
            return (u @ w[name]).unflatten(-1, (-1, 32)).transpose(-2, -3)

        shares = w["table"]
        if is_scored:
            t = (by_head("query") @ by_head("key").mT + shares).float().clamp(-21.640625, 21.640625)
            odds = (t * (1 - 0.000711917877197265625 * t * t) - 5.05078125).exp2()
            shares = (odds / odds.sum(-1, keepdim=True)).half()
        x = (
            x
            + (shares @ by_head("value")).transpose(-2, -3).flatten(-2) @ w["projection"]
            + w["projection_bias"]
        )
        return x + activation(x @ w["hidden"] + w["hidden_bias"]) @ w["output"] + w["output_bias"]

    def run(x: Tensor) -> Tensor:
        skips = []
        for layer, w in zip(layers, weights, strict=True):
            if "embed" in w:
                x = (x @ w["embed"] + w["embed_bias"]).relu()
            if "expand" in w:
                x = grid((x @ w["expand"] + w["expand_bias"]).unflatten(-1, (4, -1)), 2) + skips.pop()
            height, width, _ = x.shape
            whole = torch.nn.functional.pad(x, (0, 0, 0, -width % WIDE_SIDE, 0, -height % WIDE_SIDE), value=1)
            x = grid(block(blocks(whole, WIDE_SIDE), w, layer.is_scored), WIDE_SIDE)[:height, :width]
            if "merge" in w:
                skips.append(x)
                x = blocks(x, 2).flatten(2) @ w["merge"] + w["merge_bias"]
        return (x @ w["head"] + w["head_bias"])[..., :HEAD_RESULTS]

    return run


def compiled(layers: Sequence[WideLayer], output: tuple[int, int], frames: int) -> float:
    import torch

    run = torch.compile(network(layers, "cuda"), mode="reduce-overhead")
    width, height = GRIDS["tokens"].size(Sizes(output, output))
    tokens = torch.rand(height, width, 16, dtype=torch.half, device="cuda")
    return cuda_milliseconds(lambda: run(tokens), frames)
