"""What the emitters of source text share: a walk over the kernel that fills in a dialect's templates."""

import struct
from abc import ABC, abstractmethod
from typing import ClassVar

from d4r_shaders.ir import Instruction, Kernel
from d4r_shaders.types import TileType, Type, boolean

# Templates see the operands as {0}, {1}, ..., and {all}, {name}, {type} and {detail}.
COMMON_TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "mod": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "neg": "-{0}",
    "builtin": "{detail}",
    "lane": "{0}[{1}]",
    "get": "{0}",
    "set": "{0} = {1}",
    "load": "{detail.name}[{0}]",
    "load_now": "{detail.name}[{0}]",
    "store": "{detail.name}[{0}] = {1}",
    "when": "if ({0})",
}


class TextEmitter(ABC):
    templates: ClassVar[dict[str, str]]
    definition: ClassVar[str]
    """The statement that binds {name} of {type} to {value}."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._names: dict[Instruction, str] = {}

    @abstractmethod
    def type_name(self, type: Type | TileType) -> str: ...

    def template(self, instruction: Instruction) -> str:
        covers_buffers = instruction.op == "barrier" and any(each.coherent for each in self.kernel.buffers)
        return self.templates["buffer_barrier" if covers_buffers else instruction.op]

    def lines(self, body: list[Instruction], indent: str = "  ") -> list[str]:
        lines = []
        for instruction in body:
            name = self._names[instruction] = f"v{len(self._names)}"
            type = self.type_name(instruction.type) if instruction.type else ""
            operands = [self._names.get(each) or _literal(each) for each in instruction.operands]
            text = self.template(instruction).format(
                *operands, all=", ".join(operands), name=name, type=type, detail=instruction.detail
            )
            if instruction.op in ("when", "loop"):
                lines += [f"{indent}{text} {{", *self.lines(instruction.body, indent + "  "), indent + "}"]
            elif instruction.type is None or instruction.op == "variable":
                lines.append(f"{indent}{text};")
            else:
                lines.append(indent + self.definition.format(name=name, type=type, value=text))
        return lines


def _literal(constant: Instruction) -> str:
    assert isinstance(constant.type, Type)
    if constant.type == boolean:
        return "true" if constant.detail else "false"
    if constant.type.scalar == "u32":
        return f"{constant.detail}u"
    if constant.type.scalar == "i32":
        text = f"i32({constant.detail})"
    elif constant.type.scalar == "f16":
        text = f"f16({constant.detail!r})"
    else:
        (nearest,) = struct.unpack("f", struct.pack("f", constant.detail))
        text = f"{nearest!r}f"
    return f"({text})" if text.startswith("-") else text
