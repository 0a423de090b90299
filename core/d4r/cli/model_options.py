"""Options that shape a model as it is loaded: effects after it, its range, and CNN2's settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from d4r.loading import load
from d4r.model import Model

Fx = Annotated[
    str | None, typer.Option("--fx", metavar="CHAIN|FILE", help="Effects, after the model if there is one.")
]


def _cnn2(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="CNN2")


@dataclass(frozen=True)
class ModelOptions:
    """Keywords of `load`."""

    fx: Fx = None
    value_range: Annotated[
        float | None,
        typer.Option(
            "--range", help="What the network takes for white, such as 255. By default it is found."
        ),
    ] = None
    residual: Annotated[
        str | None,
        typer.Option(
            metavar="none|nearest|bilinear|bicubic",
            help="Add the input, so enlarged, to the network's output. By default it is found.",
        ),
    ] = None
    colour: Annotated[
        str | None, typer.Option(metavar="luma|channels", help="How a one-channel model takes colour.")
    ] = None
    noise_plane: Annotated[
        bool | None,
        typer.Option(help="Fill the network's extra channel from --set noise. By default it is found."),
    ] = None
    profile: Annotated[
        Literal["early", "late"] | None, _cnn2("--profile", "The form that it was trained for.")
    ] = None
    activation: Annotated[
        Literal["clamp", "sigmoid"] | None, _cnn2("--activation", "Of the first and last layers.")
    ] = None
    wave: Annotated[Literal["u", "v"] | None, _cnn2("--wave", "sin(10 u) or sin(20 v).")] = None
    border: Annotated[
        Literal["zero", "clamp"] | None, _cnn2("--border", "What lies outside the picture.")
    ] = None
    mip_level: Annotated[int | None, _cnn2("--mip-level", "0 to 3: the blur of the static colour.")] = None
    blend: Annotated[float | None, _cnn2("--blend", "0 to 1: the network's share of the result.")] = None
    network_alpha: Annotated[bool | None, _cnn2("--network-alpha", "Take alpha from the network.")] = None

    def load(self, source: str | list[str] | None, **more: Any) -> Model:
        return load(source, **vars(self), **more)
