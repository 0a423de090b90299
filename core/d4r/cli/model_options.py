"""Options that shape a model as it is loaded: effects after it, and CNN2's settings."""

from typing import Annotated, Literal

import typer

_CNN2 = "CNN2"

Fx = Annotated[
    str | None, typer.Option("--fx", metavar="CHAIN|FILE", help="Effects, after the model if there is one.")
]
Profile = Annotated[
    Literal["early", "late"] | None,
    typer.Option("--profile", help="The form that it was trained for.", rich_help_panel=_CNN2),
]
Activation = Annotated[
    Literal["clamp", "sigmoid"] | None,
    typer.Option("--activation", help="Of the first and last layers.", rich_help_panel=_CNN2),
]
Wave = Annotated[
    Literal["u", "v"] | None, typer.Option("--wave", help="sin(10 u) or sin(20 v).", rich_help_panel=_CNN2)
]
Border = Annotated[
    Literal["zero", "clamp"] | None,
    typer.Option("--border", help="What lies outside the picture.", rich_help_panel=_CNN2),
]
MipLevel = Annotated[
    int | None,
    typer.Option("--mip-level", help="0 to 3: the blur of the static colour.", rich_help_panel=_CNN2),
]
Blend = Annotated[
    float | None,
    typer.Option("--blend", help="0 to 1: the network's share of the result.", rich_help_panel=_CNN2),
]
NetworkAlpha = Annotated[
    bool | None,
    typer.Option("--network-alpha", help="Take alpha from the network.", rich_help_panel=_CNN2),
]
ValueRange = Annotated[
    float | None, typer.Option("--range", help="What the network takes for white, if it is not 1: often 255.")
]
Colour = Annotated[
    str | None,
    typer.Option("--colour", metavar="luma|channels", help="How a one-channel model takes colour."),
]
