"""Reads the pickles in PyTorch checkpoints. The few names that they may use all stand for inert records."""

import io
import pickle
import pickletools
from typing import Any, NamedTuple

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED

_MAX_OPCODES = 2_000_000
_MAX_NESTED_TUPLES = 500
"""Hashing a tuple recurses without a limit, which could overflow the interpreter's stack or never end."""
_FILLS_A_CONTAINER = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "DICT", "LIST"}

_STORAGE_TYPES = {
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}

# Training records that often stand beside the weights.
_IGNORED = {
    "_codecs.encode",
    "argparse.Namespace",
    "builtins.set",
    "__builtin__.set",
    "collections.Counter",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Size",
    "torch.device",
    *(f"torch.{name}" for name in ("float16", "bfloat16", "float32", "float64", "int64")),
    *(f"collections.{name}" for name in ("defaultdict", "deque")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("dict", "list", "tuple", "frozenset", "int", "long", "float", "bytes", "getattr")
    ),
    "types.SimpleNamespace",
    "typing.Any",
}
_IGNORED_PACKAGES = {
    "addict",
    "easydict",
    "lightning",
    "lightning_fabric",
    "mmcv",
    "mmengine",
    "omegaconf",
    "pytorch_lightning",
    "yacs",
}
"""Trainers' settings and logs are objects of these."""


class _ElementType(NamedTuple):
    name: str


class PickledStorage(NamedTuple):
    key: str
    element: str


class PickledTensor(NamedTuple):
    """A view of a storage, counted in elements. Nothing in it has been checked."""

    storage: Any
    offset: Any
    shape: Any
    strides: Any


def _record_type() -> type[dict[Any, Any]]:
    """A dict that takes any arguments and state. A pickle can alter a class, so each gets its own."""

    class Record(dict[Any, Any]):
        def __init__(self, *arguments: Any) -> None:
            # Python 2 passed an OrderedDict its items.
            if arguments and isinstance(arguments[0], list):
                pairs = (each for each in arguments[0] if isinstance(each, list) and len(each) == 2)
                self.update((key, value) for key, value in pairs if isinstance(key, str))

        def append(self, item: Any) -> None:
            """A list's items are dropped."""

        def __setstate__(self, state: Any) -> None:
            if isinstance(state, dict) and not self:  # An object's, such as a Namespace.
                self.attributes = state

    return Record


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self.storages: dict[str, PickledStorage] = {}
        self._record = _record_type()

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if module == "torch" and name in _STORAGE_TYPES:
            return _ElementType(_STORAGE_TYPES[name])
        if full_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: PickledTensor(storage, offset, shape, strides)
        if full_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if (
            full_name == "collections.OrderedDict"
            or full_name in _IGNORED
            or module.partition(".")[0] in _IGNORED_PACKAGES
        ):
            return self._record
        raise InputError(
            f"it asks for {full_name!r:.80}, and d4r runs no code from model files; "
            "save the weights alone, with torch.save(model.state_dict(), ...)"
        )

    def persistent_load(self, pid: Any) -> PickledStorage:
        match pid:
            # The older container adds a view of another storage, which PyTorch has long left empty.
            case ("storage", _ElementType(element), str(key), _, _, *view) if not any(view):
                return self.storages.setdefault(key, PickledStorage(key, element))
        raise InputError("it holds something other than tensors; save the model's state_dict")


def _length(stream: io.BytesIO) -> int:
    """Walk a pickle without building anything, for the unpickler trusts the sizes that it is told.

    The walk follows the stack, keeping for each object only how many tuples hashing it would visit.
    """
    start = stream.tell()
    stack: list[int] = []
    marks: list[int] = []
    memo: dict[object, int] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name, takes = opcode.name, opcode.stack_before
        if count > _MAX_OPCODES or (name.endswith("PUT") and isinstance(argument, int) and argument > count):
            raise ValueError("its structure is too large")
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if name == "DUP" else memo[argument])
        else:
            if pickletools.markobject in takes:
                first = marks.pop() - takes.index(pickletools.markobject)
            else:
                first = len(stack) - len(takes)
            tuples = 0 if name in _FILLS_A_CONTAINER else sum(stack[first:]) + name.startswith("TUPLE")
            if tuples > _MAX_NESTED_TUPLES:
                raise ValueError("its structure is too deep")
            stack[first:] = [tuples] * len(opcode.stack_after)
    return stream.tell() - start


def unpickle(stream: io.BytesIO) -> tuple[Any, dict[str, PickledStorage]]:
    """The next pickle in the stream, and the storages that it names."""
    start = stream.tell()
    try:
        length = _length(stream)
        stream.seek(start)
        unpickler = _Unpickler(stream.read(length))
        return unpickler.load(), unpickler.storages
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(f"{DAMAGED} ({error!s:.100})") from None
