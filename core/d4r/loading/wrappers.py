"""Finds a network's weights among all that a trainer saved, under whatever names it wrapped them in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

Weight = TypeVar("Weight")

_DEEPEST = 8
_INSERTED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""`torch.compile` and its kin put these in at any level."""
_HOLDERS = (
    "params", "state", "dict", "model", "net", "generator", "network", "g", "netg", "gen", "module",
    "weights", "checkpoint", "online", "student",
)  # fmt: skip
"""The network's own key is made of these words. Of several such keys, the earlier word wins."""
_AVERAGED = {"ema", "swa", "averaged", "avg"}
_TRAINING = re.compile(
    r"(.*_)?(optim|sched|discrim|critic|loss|percep|lpips|vgg|metric|callback|preprocessor|scaler|rng).*"
    r"|(net_?|model_)?d(isc)?(_.*)?|(.*_)?(epoch|step|iter|iteration|psnr|ssim)s?(_counter)?"
    r"|n_averaged|initted|num_updates|decay|loops|hyper_parameters|meta|message_hub|config",
    re.IGNORECASE,
)


def candidates(weights: Mapping[str, Weight]) -> Iterator[dict[str, Weight]]:
    """Yield the sets of weights that may be the whole network, the likeliest first.

    A part of a larger network is never one of them, since it would give a wrong picture.
    """
    return _within({_INSERTED.sub("", key): each for key, each in weights.items()}, _DEEPEST)


def _within(weights: dict[str, Weight], depth: int) -> Iterator[dict[str, Weight]]:
    own = {key: each for key, each in weights.items() if not _TRAINING.fullmatch(key.partition(".")[0][:200])}
    groups: dict[str, dict[str, Weight]] = defaultdict(dict)
    for key, each in own.items() if depth else ():
        head, _, rest = key.partition(".")
        groups[head][rest] = each
    holders = sorted((name for name in groups if {*_words(name)} <= {*_HOLDERS, *_AVERAGED}), key=_rank)
    for name in holders:
        yield from _within(groups[name], depth - 1)
    if weights and "" not in weights:
        yield weights
    if 0 < len(own) < len(weights):
        yield own
    if len(groups) == 1 and not holders:
        yield from _within(groups.popitem()[1], depth - 1)


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower()) or [name]


def _rank(name: str) -> tuple[bool, list[int]]:
    """Averaged weights are likeliest to be wanted."""
    words = _words(name)
    return _AVERAGED.isdisjoint(words), [_HOLDERS.index(each) for each in words if each in _HOLDERS]
