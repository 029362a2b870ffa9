"""The type of the array functions. A Python class could not have generated code as its entry."""

import ctypes
import functools
import types
from typing import Any

from lanewise.arrays.routing import Field
from lanewise.runtime.cpython import api

# These numbers and layouts are part of CPython's stable ABI.
_CALL, _MEMBERS, _GETSET = 50, 72, 73  # slots of a type
_OBJECT, _SIZE_T, _READ_ONLY = 16, 19, 1
_HAS_VECTORCALL = 1 << 11
_text, _int, _address = ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p


def _records(columns: list[Any], *rows: tuple[Any, ...]) -> Any:
    """A C array of structures, with one of zeros at its end. It is never freed."""
    fields = [(f"field{number}", kind) for number, kind in enumerate(columns)]
    record: Any = type("Record", (ctypes.Structure,), {"_fields_": fields})
    records = (record * (len(rows) + 1))(*rows)
    api("Py_IncRef", None, ctypes.py_object)(records)
    return ctypes.addressof(records)


def _function(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), _address).value


@functools.cache
def function_type() -> Any:
    """Its objects are pickled, shown and bound as functions are."""
    members = [
        (b"__vectorcalloffset__", _SIZE_T, Field.ENTRY, _READ_ONLY),
        (b"__dictoffset__", _SIZE_T, Field.DICT, _READ_ONLY),
        (b"__weaklistoffset__", _SIZE_T, Field.WEAK_REFERENCES, _READ_ONLY),
        (b"_entry", _SIZE_T, Field.ENTRY, 0),
        (b"_patience", _SIZE_T, Field.PATIENCE, 0),
        (b"_function", _OBJECT, Field.FUNCTION, 0),
        (b"_learn", _OBJECT, Field.LEARN, 0),
        (b"_routes", _OBJECT, Field.ROUTES, 0),
    ]
    placed = [(name, kind, 8 * word, flags) for name, kind, word, flags in members]
    dictionary = b"__dict__", _function("PyObject_GenericGetDict")
    slots = _records(
        [_int, _address],
        (_CALL, _function("PyVectorcall_Call")),
        (_MEMBERS, _records([_text, _int, ctypes.c_ssize_t, _int, _text], *placed)),
        (_GETSET, _records([_text, *[_address] * 4], dictionary)),
    )
    spec = b"lanewise.ArrayFunction", 8 * Field.SIZE, 0, _HAS_VECTORCALL, slots
    new_type = api("PyType_FromSpec", ctypes.py_object, _address)
    made = new_type(_records([_text, _int, _int, ctypes.c_uint, _address], spec))
    made.__reduce__ = lambda self: self.__qualname__
    made.__repr__ = lambda self: f"<function {self.__qualname__}>"
    made.__get__ = lambda self, to, _=None: self if to is None else types.MethodType(self, to)
    return made
