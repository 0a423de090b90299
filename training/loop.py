"""What both trainings share: options, the optimiser, replaying a step as a CUDA graph, and checkpoints."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from d4r.files import replacing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP, DECAY = 0.02, 0.7
"""Shares of the steps, in which the rate rises from 0 and falls back to it."""


def parser(description: str, steps: int, batch: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder from collect.py")
    parser.add_argument("package", type=Path, help="NAME.d4r; the checkpoint goes beside it, as NAME.pt")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--batch", type=int, default=batch)
    parser.add_argument("--rate", type=float, default=1, help="a factor on the learning rates")
    parser.add_argument(
        "--seconds", type=float, default=540, help="stop after so long; the same command goes on"
    )
    parser.add_argument(
        "--fit", action="store_true", help="take fewer steps, if need be, to end within --seconds"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Read the options, start the clock, and set PyTorch up."""
    arguments = parser.parse_args()
    arguments.deadline = time.monotonic() + arguments.seconds
    torch._dynamo.config.recompile_limit = 32  # noqa: SLF001 (PyTorch documents it under this name.)
    torch.manual_seed(arguments.seed)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    return arguments


def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False) if DEVICE == "cuda" else function


def _orthogonal(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring every singular value near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


class Optimiser:
    """Muon (Jordan et al., 2024) for the `matrices`, a batch for each shape, and Adam for the rest."""

    def __init__(
        self, network: nn.Module, matrices: Iterable[Tensor], rates: tuple[float, float], decay: float
    ) -> None:
        self.network, self._rates, self._decay = network, rates, decay
        self._groups = defaultdict(list)
        for each in matrices:
            self._groups[each.shape].append(each)
        self.momenta = [
            torch.zeros(len(group), *shape, device=DEVICE).flatten(2) for shape, group in self._groups.items()
        ]
        taken = {id(each) for group in self._groups.values() for each in group}
        self._rate, self._adam_rate = (torch.zeros((), device=DEVICE) for _ in range(2))
        rest = [each for each in network.parameters() if id(each) not in taken]
        on_gpu = DEVICE == "cuda"
        self.adam = torch.optim.Adam(rest, self._adam_rate, (0.9, 0.99), fused=on_gpu, capturable=on_gpu)

    def set_rate(self, factor: float) -> None:
        self._rate.fill_(factor * self._rates[0])
        self.adam.param_groups[0]["lr"].fill_(factor * self._rates[1])

    def step(self, loss: Tensor, longest_gradient: float) -> None:
        self.network.zero_grad()
        loss.backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self.network.parameters(), longest_gradient)
            self.adam.step()
            for group, momentum in zip(self._groups.values(), self.momenta, strict=True):
                gradients = torch.stack([each.grad.flatten(1) for each in group])
                change = _orthogonal(gradients.lerp(momentum.lerp_(gradients, 0.05), 0.95))
                change = (
                    change + self._decay * torch.stack([each.flatten(1) for each in group])
                ) * self._rate
                torch._foreach_sub_(group, [each.view(group[0].shape) for each in change])


def _replayed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Its kernels are so short that launching them one by one would take longer than running them."""
    if DEVICE != "cuda":
        step()
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        score = step()
    return lambda: graph.replay() or score


def train(
    arguments: argparse.Namespace,
    optimiser: Optimiser,
    prepare: Callable[[int], None],
    step: Callable[[], Tensor],
) -> bool:
    """`prepare` fills the tensors that `step` reads, and `step` gives a PSNR. Returns whether all ran."""
    path, first = arguments.package.with_suffix(".pt"), 0
    if path.exists():
        saved = torch.load(path, DEVICE)
        optimiser.network.load_state_dict(saved["network"])
        optimiser.adam.load_state_dict(saved["adam"])
        optimiser.momenta, first = saved["momenta"], saved["step"]
    optimiser.set_rate(0)
    prepare(first)
    step, steps, scores, started = _replayed(step), arguments.steps, [], time.monotonic()
    for number in range(first, steps):
        share = (number + 0.5) / steps
        if arguments.fit:
            spent = (time.monotonic() - started) / (arguments.deadline - started)
            share = max(share, min(1, (first + spent * (steps - first)) / steps))
        optimiser.set_rate(arguments.rate * min(share / WARM_UP, 1, (1 - share) / DECAY))
        prepare(number)
        scores.append(step().clone())
        is_late = time.monotonic() > arguments.deadline
        if is_late or (steps - 1 - number) % max(1, steps // 20) == 0:
            score, scores = torch.stack(scores).mean().item(), []
            print(f"step {number + 1}: {score:.2f} dB, {time.monotonic() - started:.0f} s", flush=True)
            if score != score:
                raise SystemExit("the training diverged; try a lower --rate")
            saved = {"network": optimiser.network.state_dict(), "adam": optimiser.adam.state_dict()}
            with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
                torch.save(saved | {"momenta": optimiser.momenta, "step": number + 1}, file)
        if is_late and number + 1 < steps:
            print("out of time" + ("" if arguments.fit else "; the same command goes on from here"))
            return arguments.fit
    return True
