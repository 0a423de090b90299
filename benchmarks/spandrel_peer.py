"""spandrel's networks in compiled PyTorch, in f16 and channels-last, with their masks ready on the GPU."""

import torch

import peers
from spandrel_networks import network

_BLOCKS = ("SwinTransformerBlock", "HAB", "OCAB", "DATB", "PSA_Block", "PLKBlock", "OSAG")


def _keep_masks(module: torch.nn.Module, kept: dict) -> None:
    """Have it make its mask once. Blocks that share `kept` have masks of one shape."""
    make = module.calculate_mask

    def once(*arguments: object, **options: object) -> object:
        if (key := getattr(module, "shift_size", None) == 0) not in kept:
            made = make(*arguments, **options)
            kept[key] = (
                tuple(each.cuda().half() for each in made) if type(made) is tuple else made.cuda().half()
            )
        module.ready_mask = kept[key]
        module.calculate_mask = lambda *_, **__: module.ready_mask
        return kept[key]

    module.calculate_mask = once


def captured(kind: str, settings: dict, width: int, height: int) -> torch.cuda.CUDAGraph:
    """Each kind of block is compiled once, and the whole frame is one CUDA graph."""
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # noqa: SLF001 (PyTorch has no other name for it.)
    model = network(kind, **settings).eval().cuda().half().to(memory_format=torch.channels_last)
    image = torch.rand(1, 3, height, width).cuda().half().to(memory_format=torch.channels_last)
    kept: dict = {}
    for module in model.modules():
        if hasattr(module, "calculate_mask"):
            _keep_masks(module, kept)
        if hasattr(module, "b_idx"):  # Only its shift follows from a DAT block's numbers.
            module.rg_idx, module.b_idx = 0, 2 * (module.attn_mask_0 is not None)
    with torch.no_grad():
        model(image)
        for module in model.modules():
            if type(module).__name__ in _BLOCKS:
                module.compile(dynamic=False)
        for _ in range(2):
            model(image)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            graph.held = model, image, model(image)
    return graph


def compiled(kind: str, settings: dict, width: int, height: int, frames: int) -> float:
    return peers.cuda_milliseconds(captured(kind, settings, width, height).replay, frames)
