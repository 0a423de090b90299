"""The presets' ten layers in PyTorch, in f16 with FP8 rounding. It is spared the shifts and their borders."""

from collections.abc import Callable, Sequence
from typing import Any

from d4r.graph import WindowLayer
from peers import cuda_milliseconds

Tensor = Any


def blocks(x: Tensor, side: int) -> Tensor:
    """H×W×C → H/side × W/side × side² × C."""
    height, width, channels = x.shape
    return x.reshape(height // side, side, width // side, side, channels).transpose(1, 2).flatten(2, 3)


def grid(x: Tensor, side: int) -> Tensor:
    return x.unflatten(2, (side, side)).transpose(1, 2).flatten(2, 3).flatten(0, 1)


def activation(z: Tensor) -> Tensor:
    c = z.clamp(-2, 2)
    return z * (0.5 + c * (0.412109375 - 0.0810546875 * c.abs()))


def network(layers: Sequence[WindowLayer], device: str) -> Callable[[Tensor], Tensor]:
    import torch

    weights = [
        {name: torch.tensor(array, dtype=torch.half, device=device) for name, array in layer.arrays.items()}
        for layer in layers
    ]

    def fp8(x: Tensor, limit: float = 448) -> Tensor:
        return x.clamp(-limit, limit).to(torch.float8_e4m3fn).half()

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return fp8(x * (x.float().square().sum(-1, keepdim=True) + 2**-13).rsqrt() * gain)

    def block(x: Tensor, w: dict[str, Tensor]) -> Tensor:
        u = norm(x, w["attention_gain"])
        query, value = (
            each.unflatten(-1, (-1, 32)).transpose(-2, -3) for each in (fp8(u @ w["query"]), u @ w["value"])
        )
        t = ((query @ query.mT + w["score_bias"]).float() * 0.017181396484375).clamp(
            -0.55615234375, 0.55615234375
        )
        steps = 32 * (t * (0.92724609375 - t * t) + 0.375)
        odds = (steps.floor() - 15).exp2() * (1 + steps.frac())
        attended = fp8((odds / odds.sum(-1, keepdim=True)).half() @ value).transpose(-2, -3).flatten(-2)
        x = x + attended @ w["projection"] + w["projection_bias"]
        z = norm(x, w["mlp_gain"]) @ w["hidden"] + w["hidden_bias"]
        return fp8(x + fp8(activation(z)) @ w["output"] + w["output_bias"])

    def run(x: Tensor) -> Tensor:
        skips = []
        for w in weights:
            if "expand" in w:
                x = grid(fp8(x @ w["expand"] + w["expand_bias"]).unflatten(-1, (4, -1)), 2) + skips.pop()
            x = grid(block(blocks(x, 4), w), 4)
            if "merge" in w:
                skips.append(x)
                x = fp8(blocks(x, 2).flatten(2) @ w["merge"] + w["merge_bias"], 6.28125)
        return x

    return run


def compiled(layers: Sequence[WindowLayer], width: int, height: int, frames: int) -> float:
    import torch

    run = torch.compile(network(layers, "cuda"), mode="reduce-overhead")
    tokens = torch.randn(-(-height // 32) * 16, -(-width // 32) * 16, 64, dtype=torch.half, device="cuda")
    return cuda_milliseconds(lambda: run(tokens), frames)
