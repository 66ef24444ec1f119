"""Read pickled NumPy arrays, as in OpenGait's datasets, without executing any code.

The few globals that NumPy's pickles use are bound to stubs that only record their arguments.
NumPy's own functions would also build object arrays from arbitrary bytes. An array's data stays in
the file until it is read, so that its shape can be checked first.
"""

import io
import math
import pickle
import pickletools
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaittorch.errors import TooLargeError
from gaittorch.transforms.samples import MAX_FRAMES

MAX_OPCODES = 32 * MAX_FRAMES  # a frame in a list takes about 30
MAX_STRUCTURE_BYTES = 2**25  # of a pickle without its array data
MIN_PAYLOAD_BYTES = 64  # names and type codes are shorter

# In bytes. A negative size means that the argument is lines of text, or has a length prefix.
_ARGUMENT_SIZES = {x.code.encode("latin-1"): x.arg.n if x.arg else 0 for x in pickletools.opcodes}
_PREFIX_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_TEXT_OPCODES = (pickle.SHORT_BINUNICODE, pickle.BINUNICODE, pickle.BINUNICODE8)


class _Payload(NamedTuple):
    """The location of a long string in a pickle."""

    file: IO[bytes]
    offset: int
    length: int
    is_text: bool  # before protocol 3, bytes are stored as text

    def read(self) -> bytes:
        self.file.seek(self.offset)
        data = self.file.read(self.length)
        return data.decode().encode("latin-1") if self.is_text else data


class _DtypeStub:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class LazyArray:
    """A pickled array whose data has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.set_header(data, dtype, shape, "F" if is_fortran else "C")

    def set_header(
        self, data: _Payload | bytes, dtype: _DtypeStub, shape: Any, order: Any, axes: Any = None
    ) -> LazyArray:
        self._data, self._order, self._axes = data, order, axes
        self._stored_shape = tuple(map(int, shape))
        self.shape = tuple(self._stored_shape[axis] for axis in axes or range(len(shape)))
        self.dtype = np.dtype(dtype.code)
        return self

    def read(self) -> NDArray[Any]:
        data = self._data
        if isinstance(data, _Payload):
            # As text, a byte takes up to two.
            if data.length > 2 * math.prod(self.shape) * self.dtype.itemsize:
                raise ValueError("it is damaged: an array is longer than its shape")
            data = data.read()
        array = np.frombuffer(data, self.dtype)
        array = array.reshape(self._stored_shape, order="F" if self._order == "F" else "C")
        return array if self._axes is None else array.transpose(self._axes)


_ALLOWED_GLOBALS = {
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": LazyArray,
    "numpy.core.numeric._frombuffer": lambda *arguments: LazyArray().set_header(*arguments),
    "_codecs.encode": lambda text, _: text.encode("latin-1") if isinstance(text, str) else text,
    "__builtin__.bytes": lambda: b"",
}


class _ArrayUnpickler(pickle.Unpickler):
    def __init__(self, structure: bytearray, payloads: list[_Payload]) -> None:
        super().__init__(io.BytesIO(structure))
        self._payloads = payloads

    def persistent_load(self, index: Any) -> _Payload:
        return self._payloads[index]

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module.replace('._core.', '.core.')}.{name}"
        if full_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it names {full_name}, and only NumPy arrays are read")
        return _ALLOWED_GLOBALS[full_name]


def load_lazy_arrays(file: IO[bytes], name: str) -> LazyArray | list[LazyArray]:
    """Return the array or list of arrays in an open pickle. Raise `ValueError` for all else."""
    unpickler = _ArrayUnpickler(*_extract_payloads(file, name))
    try:
        loaded = unpickler.load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(str(error) or "it is damaged") from error
    is_list = type(loaded) in (list, tuple) and len(loaded) > 0
    for item in loaded if is_list else [loaded]:
        if not (isinstance(item, LazyArray) and hasattr(item, "dtype")):
            description = f"{'list with a ' if is_list else ''}{type(item).__name__}"
            raise ValueError(f"it holds a {description}, and only NumPy arrays are read")
    return list(loaded) if is_list else loaded


def _extract_payloads(file: IO[bytes], name: str) -> tuple[bytearray, list[_Payload]]:
    """Return the pickle with a persistent ID for each long string, and those strings' locations.

    No length or memo index remains that would make the unpickler allocate much memory.
    """
    structure, read = bytearray(), file.read
    payloads: list[_Payload] = []
    for opcode_count in range(MAX_OPCODES):
        opcode = read(1)
        size = _ARGUMENT_SIZES.get(opcode)
        if size is None:
            raise ValueError("it is truncated, or not a pickle")
        if size == 0:
            structure += opcode
            if opcode == pickle.STOP:
                return structure, payloads
            continue
        if size > 0:
            argument = read(size)
            if opcode == pickle.FRAME:  # it only groups opcodes, by a length that no longer holds
                continue
        elif size in _PREFIX_BYTES:
            argument = read(_PREFIX_BYTES[size])
            length = int.from_bytes(argument, "little")
            if length < MIN_PAYLOAD_BYTES:
                argument += read(length)
            else:
                argument = len(payloads).to_bytes(4, "little") + pickle.BINPERSID
                payloads.append(_Payload(file, file.tell(), length, opcode in _TEXT_OPCODES))
                opcode = pickle.BININT
                file.seek(length, io.SEEK_CUR)
        else:
            line_count = 2 if opcode in (pickle.GLOBAL, pickle.INST) else 1
            argument = b"".join(file.readline(MAX_STRUCTURE_BYTES) for _ in range(line_count))
        if (opcode == pickle.LONG_BINPUT and int.from_bytes(argument, "little") > opcode_count) or (
            opcode == pickle.PUT and int(argument) > opcode_count
        ):
            raise ValueError("it is damaged: a memo index exceeds the number of objects")
        structure += opcode + argument
        if len(structure) > MAX_STRUCTURE_BYTES:
            break
    raise TooLargeError(
        name, f"it is over the limit of {MAX_FRAMES:,} frames, or holds much that is not an array"
    )
