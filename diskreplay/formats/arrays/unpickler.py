"""Read a pickle as data, without running its code.

A pickle is a program that names classes and functions and calls them. Here no name is ever imported. The few that
stand for containers, arrays and tensors lead to the functions in this module, and every other leads to a `PickledCall`.
NumPy's own constructors are kept out of reach too, since they can be made to take bytes for pointers.
"""

import io
from collections.abc import Callable, Collection
from math import prod
from typing import IO, Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import check_claim
from diskreplay.formats.arrays.memory import check_fits
from diskreplay.formats.arrays.pickle_limits import LimitedUnpickler, check_extent, check_keys

MEMORY_PER_BYTE = 2
"""What a pickle of arrays takes for each of its bytes: what was read, and the arrays made of it."""

_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "UntypedStorage": "uint8",
}


class PickledCall:
    """What the pickle would have given to a class or a function. A subclass has that class's or function's name."""

    arguments: tuple[Any, ...]
    """Those of the call. A named tuple's values are here, without their names."""
    attributes: dict[Any, Any]
    """The object's attributes, and its entries if it was a kind of dict."""
    elements: list[Any]
    """Its elements if it was a kind of list."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "PickledCall":
        record = super().__new__(cls)
        record.arguments = arguments
        record.attributes = keywords
        record.elements = []
        return record

    def __setstate__(self, state: Any) -> None:
        # A class with __slots__ saves a pair of dicts.
        for part in state if isinstance(state, tuple) else [state]:
            if isinstance(part, dict):
                self.attributes.update(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.attributes[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def __call__(self, *arguments: Any) -> "PickledCall":
        return type(self)(*arguments)


def load(file: IO[bytes], size: int, read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Return the next object in `file`, which holds at most `size` bytes.

    A .pt archive keeps its tensors apart, and `read_storage` fetches them.
    """
    unpickler = _Unpickler(file, size, _STAND_INS, read_storage)
    value = unpickler.load()
    check_extent(value, size + sum(storage.nbytes for storage in unpickler.storages.values()), _parts_of)
    return value


def check(file: IO[bytes], size: int) -> None:
    """Refuse the next pickle in `file` if it is past the limits, before PyTorch reads it. Nothing is rebuilt."""
    check_extent(_Unpickler(file, size, {("collections", "OrderedDict"): _dict}, None).load(), size, _parts_of)


def _parts_of(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, PickledCall):
        return value.arguments, value.attributes, value.elements
    return value.ravel().tolist() if isinstance(value, np.ndarray) and value.dtype.kind == "O" else ()


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


class _Unpickler(LimitedUnpickler):
    def __init__(
        self,
        file: IO[bytes],
        size: int,
        stand_ins: dict[tuple[str, str], Callable[..., Any]],
        read_storage: Callable[[str], bytes] | None,
    ):
        super().__init__(file, size)
        self.stand_ins = stand_ins
        self.read_storage = read_storage
        self.storages: dict[str, np.ndarray] = {}
        self.classes: dict[tuple[str, str], type] = {}

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "joblib":
            raise InvalidInput("joblib wrote it. Load it with joblib.load, and pass the result to import_data.")
        if (package, name) in self.stand_ins:
            return self.stand_ins[package, name]
        if (module, name) not in self.classes:
            self.classes[module, name] = type(name, (PickledCall,), {"__module__": module})
        return self.classes[module, name]

    def persistent_load(self, reference: Any) -> Any:
        if self.read_storage is None:
            return reference
        _, storage_class, key, *_ = reference
        check_keys([key])
        if key not in self.storages:
            self.storages[key] = _storage(storage_class, self.read_storage(key))
        return self.storages[key]


class _Dtype:
    """A dtype that is rebuilt from its description alone, so that NumPy checks it."""

    def __init__(self, code: Any, *_: Any):
        name = code.__name__ if isinstance(code, type) else code
        if not isinstance(name, str):
            raise ValueError("a dtype is malformed")
        self.is_bfloat16 = name == "bfloat16"
        self.dtype = np.dtype({"bfloat16": "uint16", "record": "V"}.get(name, name))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, byte_order, subarray, names, fields, itemsize, *_ = state
        if subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif names:
            check_keys(names)
            formats = [fields[name][0].dtype for name in names]
            offsets = [fields[name][1] for name in names]
            self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
        else:
            self.dtype = self.dtype.newbyteorder(byte_order)

    def values(self, content: Any) -> np.ndarray:
        if isinstance(content, str):
            content = content.encode("latin1")
        if not isinstance(content, bytes | bytearray):
            raise ValueError("an array's content is not bytes")
        values = np.frombuffer(content, self.dtype)
        return widen_bfloat16(values) if self.is_bfloat16 else values


class _CheckedArray(np.ndarray):
    """A pickle makes an empty array first and fills it afterwards. This one checks what it is filled with."""

    def __setstate__(self, state: Any) -> None:
        shape, described, is_fortran, content = state[-4:]
        if not isinstance(described, _Dtype) or self.size:
            raise ValueError("an array is malformed")
        if not all(isinstance(length, int) for length in shape):
            raise ValueError("an array's shape is malformed")
        dtype = described.dtype
        if dtype.hasobject:
            if not isinstance(content, list) or len(content) != prod(shape):
                raise ValueError("an array does not have the elements of its shape")
            check_fits("an array of objects", len(content) * dtype.itemsize)
        elif described.is_bfloat16:
            dtype = np.dtype(np.float32)
            content = described.values(content).tobytes()
        super().__setstate__((1, shape, dtype, is_fortran, content))


def _empty_array(*_: Any) -> np.ndarray:
    return _CheckedArray(0)


def _array_from_buffer(content: Any, described: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    values = described.values(content).view(_CheckedArray)
    if order == "K" and axes is not None:
        return values.reshape(shape).transpose(axes)
    return values.reshape(shape, order=order)


def _scalar(described: _Dtype, content: Any) -> Any:
    if not described.dtype.itemsize:
        return ""
    return described.values(content)[0]


def _jax_array(_function: Any, _arguments: Any, state: Any, *_: Any) -> np.ndarray:
    array = _CheckedArray(0)
    array.__setstate__(state)
    return array


def _storage(storage_class: type, content: bytes) -> np.ndarray:
    dtype = _STORAGE_DTYPES.get(storage_class.__name__)
    if dtype is None:
        raise InvalidInput(f"it holds a tensor in a {storage_class.__name__}. Convert that to float32 or int64.")
    if dtype == "bfloat16":
        return widen_bfloat16(np.frombuffer(content, np.uint16))
    return np.frombuffer(content, dtype)


def _embedded_storage(content: bytes) -> np.ndarray:
    """In a plain pickle, a tensor's storage is five more pickles, the count of its elements, and the elements."""
    file = io.BytesIO(content)
    _magic, _protocol, _system, reference, _keys = [load(file, len(content)) for _ in range(5)]
    return _storage(reference[1], content[file.tell() + 8 :])


def _tensor(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    if not isinstance(storage, np.ndarray) or storage.dtype.kind not in "biuf" or min((offset, *strides)) < 0:
        raise ValueError("a tensor is malformed")
    size = storage.itemsize
    if not prod(shape):
        return _CheckedArray(shape, storage.dtype)
    if offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) >= storage.size:
        raise ValueError("a tensor reaches past its storage")
    tensor = _CheckedArray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])
    check_claim("a tensor", tensor, storage.nbytes)
    return tensor


def _tensor_of_dtype(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, _gradient: Any, _hooks: Any, dtype: type, *_: Any
) -> np.ndarray:
    """The newer dtypes have no storage class of their own, so their storage is bytes."""
    if dtype.__name__ not in ("uint16", "uint32", "uint64"):
        raise InvalidInput(f"it holds a tensor of {dtype.__name__}. Convert that to float32 or int64.")
    return _tensor(storage.view(dtype.__name__), offset, shape, strides)


def _string_dtype(*_: Any) -> _Dtype:
    """NumPy saves text of any length as it saves objects."""
    return _Dtype("O")


def _tensordict(_class: Any, state: Any) -> dict[Any, Any]:
    return _Dict(state["_tensordict"])


def _first(value: Any, *_: Any) -> Any:
    return value


def _list(elements: Any = (), *_: Any) -> list[Any]:
    return list(elements) if isinstance(elements, list | tuple) else []


class _Dict(dict[Any, Any]):
    """Unlike a plain dict, this takes the attributes that PyTorch sets on a state dict."""


def _dict(pairs: Any = (), *_: Any) -> dict[Any, Any]:
    """The first argument of a defaultdict is a function, which is dropped."""
    if isinstance(pairs, list):
        check_keys(key for key, _ in pairs)
    return _Dict(pairs if isinstance(pairs, list | dict) else ())


def _bytes(text: Any = "", *_: Any) -> bytes:
    """Protocols before 3 spell bytes as a call that encodes a string."""
    return text if isinstance(text, bytes) else text.encode("latin1")


def _old_style_object(record_class: Any, _base: Any, content: Any) -> Any:
    """Protocols before 2 make every object through copyreg, with the content of the list, dict or tuple it extends."""
    if isinstance(content, tuple):
        return record_class(*content)
    record = record_class()
    if isinstance(content, list):
        record.extend(content)
    elif isinstance(content, dict):
        record.attributes.update(content)
    return record


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "_reconstruct"): _empty_array,
    ("numpy", "_frombuffer"): _array_from_buffer,
    ("numpy", "scalar"): _scalar,
    ("numpy", "_convert_to_stringdtype_kwargs"): _string_dtype,
    ("jax", "_reconstruct_array"): _jax_array,
    ("torch", "_load_from_bytes"): _embedded_storage,
    ("torch", "_rebuild_tensor_v2"): _tensor,
    ("torch", "_rebuild_tensor_v3"): _tensor_of_dtype,
    ("torch", "_rebuild_parameter"): _first,
    ("tensordict", "_make_td"): _tensordict,
    ("collections", "deque"): _list,
    ("collections", "OrderedDict"): _dict,
    ("collections", "defaultdict"): _dict,
    ("_codecs", "encode"): _bytes,
    ("builtins", "bytes"): _bytes,
    ("__builtin__", "bytes"): _bytes,
    ("copyreg", "_reconstructor"): _old_style_object,
    ("copy_reg", "_reconstructor"): _old_style_object,
}
"""By top-level package and name, since NumPy has moved its functions between modules."""
