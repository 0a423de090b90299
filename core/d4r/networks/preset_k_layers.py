"""Preset K's eleven layers: their sizes, their shifts, and how they are wired."""

from collections.abc import Sequence
from typing import NamedTuple

from d4r.graph import Node, WideLayer

_DEEPEST_SHIFTS = (0, 2, 5, 6, 4, 0, 1, 4, 7, 5, 2, 1, 3, 7, 6, 3)


class KLayer(NamedTuple):
    name: str
    level: int
    """Its grid is the token grid, halved so many times."""
    channels: int
    heads: int
    is_scored: bool = True
    merged: int = 0
    """An encoder's channels after its merge."""
    coarse: int = 0
    """The channels of a decoder's coarse input."""

    @property
    def embeds(self) -> bool:
        return self.level == 0 and not self.coarse

    @property
    def has_head(self) -> bool:
        return self.level == 0 and bool(self.coarse)

    @property
    def shifts(self) -> tuple[int, ...]:
        """Each level's follow from those of the next coarser one."""
        shifts: tuple[int, ...] = _DEEPEST_SHIFTS
        for _ in range(5 - self.level):
            shifts = tuple((2 * each + 4) % 8 for each in shifts)
        return shifts


K_LAYERS = (
    KLayer("enc0", 0, 32, 2, is_scored=False, merged=64),
    KLayer("enc1", 1, 64, 2, is_scored=False, merged=64),
    KLayer("enc2", 2, 64, 2, merged=96),
    KLayer("enc3", 3, 96, 4, merged=128),
    KLayer("enc4", 4, 128, 4, merged=160),
    KLayer("dec5", 5, 160, 8),
    KLayer("dec4", 4, 128, 4, coarse=160),
    KLayer("dec3", 3, 96, 4, coarse=128),
    KLayer("dec2", 2, 64, 2, coarse=96),
    KLayer("dec1", 1, 64, 2, coarse=64),
    KLayer("dec0", 0, 32, 2, is_scored=False, coarse=64),
)


def layer_nodes(layers: Sequence[WideLayer], tokens: str) -> list[Node]:
    """The layers are in the order of K_LAYERS. The first reads `tokens`, and the last is named `dec0`."""
    nodes, skips = [], list[str]()
    for kind, op in zip(K_LAYERS, layers, strict=True):
        nodes.append(Node(kind.name, op, (tokens, skips.pop()) if kind.coarse else (tokens,)))
        skips += [kind.name] * bool(kind.merged)
        tokens = kind.name + ".merged" * bool(kind.merged)
    return nodes
