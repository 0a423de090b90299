"""The hooks that a plugin in the `d4r` entry-point group can implement. None runs per frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from d4r.device.contract import Backend
    from d4r.graph.ops import Floats
    from d4r.model import Model

CONTRACT = 3
"""The contract's version. It rises when the contract gains something; plugins for earlier ones still work."""

hookspec = pluggy.HookspecMarker("d4r")
hookimpl = pluggy.HookimplMarker("d4r")


@hookspec
def d4r_backends() -> Sequence[Backend]:  # type: ignore[empty-body]
    """Return the plugin's backends. This is called once in a process, for every plugin."""


@hookspec(firstresult=True)
def d4r_load_model(path: Path) -> Model | None:
    """The model in an existing file or folder, or None if it is not in this plugin's format.

    The first answer wins. Raise `d4r.InputError` for a file that is in the format but cannot be used.
    """


@hookspec(firstresult=True)
def d4r_recognise_weights(weights: Mapping[str, Floats]) -> Model | None:
    """The model for a checkpoint's weights, or None if they are not of this plugin's architecture.

    They are f32, and named as in PyTorch's `state_dict`. The first answer wins.
    """
