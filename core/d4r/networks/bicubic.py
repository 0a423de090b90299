"""Plain bicubic enlargement: the baseline that any network should beat."""

from d4r.graph import GraphBuilder, Resize
from d4r.model import Model


def bicubic(name: str, scale: int, channels: int = 3) -> Model:
    builder = GraphBuilder(channels)
    builder.add(Resize(scale, "bicubic"), builder.input, name="bicubic")
    return Model(name=name, architecture="bicubic", graph=builder.build(), licence="MIT")
