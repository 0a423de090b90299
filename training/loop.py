"""What both trainings share: options, the optimiser, replaying a step as a CUDA graph, and checkpoints."""

import argparse
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from d4r.files import replacing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP, DECAY = 0.02, 0.7
"""Shares of the steps, in which the rate rises from 0 and falls back to it."""
STEPS_AHEAD, REPORT_SECONDS = 8, 30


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
        "--seconds", type=float, default=540, help="stop after so long; 0 only packages the checkpoint"
    )
    parser.add_argument(
        "--fit", action="store_true", help="take fewer steps, if need be, to end within --seconds"
    )
    parser.add_argument(
        "--wait-for", type=Path, metavar="FILE", help="get ready, and start the clock once this file exists"
    )
    parser.add_argument("--go-on", action="store_true", help="start from the weights that d4r ships")
    parser.add_argument("--eager", action="store_true", help="do without torch.compile")
    parser.add_argument("--no-replay", action="store_true", help="do without CUDA graphs")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Read the options, start the clock, and set PyTorch up."""
    arguments = parser.parse_args()
    if not arguments.package.parent.is_dir():
        parser.error(f"the folder {arguments.package.parent} does not exist")
    arguments.started = time.time()
    if arguments.eager:
        torch.compiler.set_stance("force_eager")
    torch._dynamo.config.suppress_errors = True  # noqa: SLF001 (What fails to compile warns, and runs as it is.)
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
        self._rate, self._adam_rate, self.gradient_length = (torch.zeros((), device=DEVICE) for _ in range(3))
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
            self.gradient_length = nn.utils.clip_grad_norm_(self.network.parameters(), longest_gradient)
            # One gradient that is not finite spreads through the clipping. The step then has none.
            for each in self.adam.param_groups[0]["params"]:
                each.grad.nan_to_num_(0, 0, 0)
            self.adam.step()
            for group, momentum in zip(self._groups.values(), self.momenta, strict=True):
                gradients = torch.stack([each.grad.flatten(1) for each in group]).nan_to_num_(0, 0, 0)
                change = _orthogonal(gradients.lerp(momentum.lerp_(gradients, 0.05), 0.95))
                change = (
                    change + self._decay * torch.stack([each.flatten(1) for each in group])
                ) * self._rate
                torch._foreach_sub_(group, [each.view(group[0].shape) for each in change])


def upload(target: Tensor, values: np.ndarray) -> None:
    """The copy is queued behind the steps that have been launched, and the host does not wait for it."""
    source = torch.from_numpy(np.ascontiguousarray(values)).to(target.dtype)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def _replayed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Its kernels are so short that launching them one by one would take longer than running them."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        score = step()
    return lambda: graph.replay() or score


def _keep_pace(marks: deque) -> None:
    """Wait for an earlier step, so that the host's clock is the device's and yet the device never idles."""
    if DEVICE == "cuda":
        marks.append(torch.cuda.Event())
        marks[-1].record()
        if len(marks) > STEPS_AHEAD:
            marks.popleft().synchronize()


def _deadline(arguments: argparse.Namespace) -> float:
    """Wait for the turn, and return when it ends, as `time.time` counts."""
    if not arguments.wait_for:
        return arguments.started + arguments.seconds
    while not arguments.wait_for.exists():
        time.sleep(0.05)
    return max(arguments.started, arguments.wait_for.stat().st_mtime) + arguments.seconds


def _resume(path: Path, optimiser: Optimiser) -> tuple[int, float]:
    """Return how many steps have been taken, and what share of the schedule."""
    if not path.exists():
        return 0, 0
    saved = torch.load(path, DEVICE)
    optimiser.network.load_state_dict(saved["network"])
    optimiser.adam.load_state_dict(saved["adam"])
    optimiser.momenta = saved["momenta"]
    torch.manual_seed(torch.initial_seed() + saved["step"])
    return saved["step"], saved["share"]


def _save(path: Path, optimiser: Optimiser, step: int, share: float) -> None:
    saved = {"network": optimiser.network.state_dict(), "adam": optimiser.adam.state_dict()}
    with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
        torch.save(saved | {"momenta": optimiser.momenta, "step": step, "share": share}, file)


def _report(number: int, scores: list[Tensor], seconds: float) -> None:
    values = torch.stack(scores).cpu()
    good = values[values.isfinite()]
    skipped = f"; {len(values) - len(good)} steps were not finite" if len(good) < len(values) else ""
    print(f"step {number}: {good.mean():.2f} dB, {seconds:.0f} s{skipped}", flush=True)
    if 2 * len(good) < len(values):
        raise SystemExit("the training diverged; try a lower --rate")


def train(
    arguments: argparse.Namespace,
    optimiser: Optimiser,
    prepare: Callable[[int], None],
    step: Callable[[], Tensor],
) -> None:
    """`prepare` fills the tensors that `step` reads, and `step` gives a PSNR.

    This returns with a checkpoint written, when the steps or the time are used up or SIGTERM arrives.
    """
    path = arguments.package.with_suffix(".pt")
    first, done = _resume(path, optimiser)
    if done >= 1 or first >= arguments.steps or arguments.seconds <= 0:
        return
    optimiser.set_rate(0)
    prepare(first)
    if DEVICE == "cuda" and not arguments.no_replay:
        step = _replayed(step)

    def scored() -> Tensor:
        return step() + 0 * optimiser.gradient_length  # It is not finite if the gradient is not.

    # A step that changes no weight shows, before any waiting, that all is well.
    _report(first, [scored()], time.time() - arguments.started)
    deadline, scores, marks, stops = _deadline(arguments), [], deque(), []
    started = reported = time.time()
    former = signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    try:
        for number in range(first + 1, arguments.steps + 1):
            now, progress = time.time(), (number - first) / (arguments.steps - first)
            if arguments.fit and deadline > started:
                progress = max(progress, min(1, (now - started) / (deadline - started)))
            share = done + (1 - done) * progress
            optimiser.set_rate(arguments.rate * min(share / WARM_UP, 1, (1 - share) / DECAY))
            prepare(number - 1)
            scores.append(scored())
            _keep_pace(marks)
            is_last = progress >= 1 or now >= deadline or bool(stops)
            if is_last or now > reported + REPORT_SECONDS:
                _report(number, scores, now - started)
                _save(path, optimiser, number, 1 if progress >= 1 else share)
                scores, reported = [], now
            if is_last:
                break
    finally:
        signal.signal(signal.SIGTERM, former)
    if progress < 1:
        print("stopped early; the same command goes on from here")
