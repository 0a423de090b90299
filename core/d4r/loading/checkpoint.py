"""Checkpoints hold weights and no graph, so the architecture is recognised from their names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from d4r.errors import InputError
from d4r.formats.cnn2 import CONFIG_KEYS, from_checkpoint
from d4r.formats.elements import as_floats
from d4r.loading.asking import first_model
from d4r.loading.unsupported import ATTENDS, refusal
from d4r.loading.wrappers import candidates
from d4r.model import Model
from d4r.networks import (
    cnn2,
    compact,
    cugan,
    dat,
    dncnn,
    drct,
    drunet,
    hat,
    mosr,
    omnisr,
    plksr,
    rcan,
    rgt,
    rlfn,
    rrdb,
    safmn,
    span,
    srformer,
    swift_srgan,
    swinir,
)

ARCHITECTURES = (
    *(compact, span, rlfn, dncnn, rrdb, plksr, mosr, cugan, rcan, safmn, swift_srgan, drunet),
    *(swinir, hat, drct, srformer, dat, rgt, omnisr),
)


def model_from_weights(name: str, weights: Mapping[str, NDArray[Any]]) -> Model:
    """The model whose architecture has weights of these names, as in PyTorch's `state_dict`.

    A CNN2's settings may stand beside them, under names such as `config.mip_level`.
    """
    weights = dict(weights)
    config = {
        key: as_floats(weights.pop(f"config.{key}")) for key in CONFIG_KEYS if f"config.{key}" in weights
    }
    crash = family = None
    for inner in candidates({key: as_floats(array) for key, array in weights.items()}):
        family = family or refusal(inner)
        try:
            found = first_model("d4r_recognise_weights", inner)
        except InputError as error:
            raise InputError(family or str(error)) from None
        if isinstance(found, Model):
            return replace(found, name=name)
        crash = crash or found
        if model := from_checkpoint(name, inner, config):
            return model
    if crash or family:
        raise InputError(crash or family)
    if not weights:
        raise InputError("it holds no weights")
    examples = ", ".join(f"{key!r:.60}" for key in sorted(weights)[:3])
    known = ", ".join(architecture.NAME for architecture in (*ARCHITECTURES, cnn2))
    if any(re.search(r"qkv|relative_position|in_proj", key) for key in weights):
        advice = ATTENDS
    else:
        advice = "Export it to ONNX, which holds the network as well as the weights"
    raise InputError(
        f"its architecture is unknown ({len(weights)} tensors, such as {examples}); "
        f"d4r recognises {known}. {advice}"
    )
