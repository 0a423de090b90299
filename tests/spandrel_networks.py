"""spandrel's networks with seeded weights, as the judge of d4r's own."""

import re
import sys
from importlib import import_module
from unittest.mock import MagicMock, patch

import numpy as np
import torch

_WITHOUT_TORCHVISION = dict.fromkeys(
    ("torchvision", "torchvision.transforms", "torchvision.transforms.functional", "torchvision.ops"),
    MagicMock(),
)
"""None of these networks needs it, and its wheel does not load beside every build of PyTorch."""

with patch.dict(sys.modules, _WITHOUT_TORCHVISION):
    import spandrel
    import spandrel_extra_arches

    _MODULES = {name: each for name, each in sys.modules.items() if name not in _WITHOUT_TORCHVISION}
sys.modules.update(_MODULES)
spandrel_extra_arches.install(ignore_duplicates=True)


def network(name, **settings):
    """`name` is a class of spandrel's, after its folder and a dot if they differ."""
    family, _, kind = name.rpartition(".")
    package = "spandrel_extra_arches" if name == "SRFormer" else "spandrel"
    return getattr(import_module(f"{package}.architectures.{family or kind}"), kind)(**settings)


def seeded_weights(name, **settings):
    """Every weight matters: new networks have tables, biases and gains that would hide a mistake."""
    torch.manual_seed(0)
    weights = network(name, **settings).state_dict()
    for key, weight in weights.items():
        if not weight.is_floating_point() or re.search("_mask|rpe_biases|init_pos|_mean\\.", key):
            continue
        if "table" in key or "rel_pos_bias" in key:
            weight.normal_(0, 1)
        elif key.endswith(("running_var", "temperature")):
            weight.uniform_(0.5, 2)
        elif weight.ndim == 1:
            weight.add_(torch.randn_like(weight) * 0.05)
        else:
            # Layers that end a network or a branch are weaker, which keeps the result within 0..1.
            gain = (
                0.3 if re.search("last|bottom|upsampl|up\\.0|to_img\\.0|tail|refine|final|fc2", key) else 0.8
            )
            weight.normal_(0, gain * weight[0].numel() ** -0.5)
    if "start_unshuffle" in settings:  # Its trainer has the unshuffle and the first layer in one list.
        return {key.replace("conv_first", "conv_first.1"): weight for key, weight in weights.items()}
    return weights


def expected(weights, picture):
    """Return what spandrel makes of a checkpoint and an H×W×C picture, before it clamps that."""
    model = spandrel.ModelLoader().load_from_state_dict(dict(weights)).eval()
    with torch.no_grad(), patch.object(torch.Tensor, "clamp_", lambda values, *_: values):
        return np.moveaxis(model(torch.tensor(np.moveaxis(picture, 2, 0))[None])[0].numpy(), 0, 2)
