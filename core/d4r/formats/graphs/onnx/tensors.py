"""The arrays in an ONNX file, or in the files beside it."""

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from d4r.errors import InputError
from d4r.formats.archive import DAMAGED, check_size
from d4r.formats.graphs.views import Array
from d4r.formats.placeholders import refuse_placeholder

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


class TensorReader:
    def __init__(self, path: Path, length: int) -> None:
        self._folder = path.parent
        self._roots = {path.parent.resolve(), path.resolve().parent}
        # The Hugging Face cache holds links to blobs, which are the repository's own or shared by all.
        for folder in path.absolute().parents:
            if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
                self._roots |= {(each / "blobs").resolve() for each in folder.parents[:2]}
        self.bytes_read, self._dense_bytes = length, 0

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._dense(tensor)
        name = f"tensor {tensor.name!r:.80}"
        try:
            kind = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if kind.kind in "OSUc" or len(tensor.dims) > 8 or min(tensor.dims, default=0) < 0:
                raise InputError(f"{name} is not an array of numbers")
            size = math.prod(tensor.dims) * kind.itemsize
            if tensor.data_location == TensorProto.EXTERNAL:
                content = self._external(name, {each.key: each.value for each in tensor.external_data}, size)
                tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
            elif size > 16 * tensor.ByteSize():
                raise InputError(f"{name} is larger than the file; {DAMAGED}")
            return np.asarray(numpy_helper.to_array(tensor))
        except (KeyError, ValueError, TypeError, OverflowError):
            raise InputError(f"{name} cannot be read; {DAMAGED}") from None

    def _dense(self, tensor: SparseTensorProto) -> Array:
        values, places = self.read(tensor.values), self.read(tensor.indices)
        self._dense_bytes += abs(math.prod(tensor.dims)) * values.itemsize
        check_size(self._dense_bytes)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = (
            values
        )
        return dense

    def _external(self, name: str, place: dict[str, str], size: int) -> bytes:
        location, offset = place["location"], int(place.get("offset") or 0)
        path = self._folder / location.replace("\\", "/")
        if not any(path.resolve().is_relative_to(root) for root in self._roots):
            raise InputError(f"{name} lies in {location!r:.80}, outside the model's folder")
        if not path.is_file():
            raise InputError(f"its weights are in {location!r:.80}, which must lie beside it")
        refuse_placeholder(path, f"{location!r:.80}", may_be_empty=not size)
        if not 0 <= offset <= path.stat().st_size - size:
            raise InputError(f"{location!r:.80} is too short for {name}; {DAMAGED}")
        self.bytes_read += size
        check_size(self.bytes_read)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
