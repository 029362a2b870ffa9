"""Every type of argument, on inputs so small that only the cost of the call is left.

A peer gets the same arguments, and its cheapest way to use them.
"""

import array
import functools
import itertools
import re
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Call, Race, Result

# Lanewise's call, NumPy's and torch's.
_CALLS = [
    ("argmax(x)", "x.argmax()", ""),
    ("argmax(m, axis=1, keepdims=True)", "m.argmax(axis=1, keepdims=True)", ""),
    ("argmax(m, one, keepdims=yes)", "m.argmax(one, keepdims=yes)", ""),
    ("argmax(m, rank0)", "m.argmax(rank0)", ""),
    ("argmax(m, 1, out=places)", "m.argmax(1, places)", ""),
    ("argmax(strided)", "strided.argmax()", ""),
    ("argmax(transposed, 0)", "transposed.argmax(0)", ""),
    ("argmax(read_only)", "read_only.argmax()", ""),
    ("argmax(swapped)", "swapped.argmax()", ""),
    ("argmax(unaligned)", "unaligned.argmax()", ""),
    ("argmax(subclass)", "subclass.argmax()", ""),
    ("argmax(unmasked)", "unmasked.argmax()", ""),
    ("argmax(buffer)", "asarray(buffer).argmax()", ""),
    *(
        (f"argmax({dtype}s)", f"{dtype}s.argmax()", "")
        for dtype in ("bool", "uint8", "int32", "int64", "float16", "float64")
    ),
    *(
        (f"argmax({name})", f"asarray({name}).argmax()", "")
        for name in ("float_list", "int_list", "mixed_list", "nested_list", "float_tuple")
    ),
    ("argmax(tensor)", "tensor.numpy().argmax()", "tensor.argmax()"),
    ("reduce_max(m, (0, 1))", "m.max((0, 1))", ""),
    ("reduce_max(m, [0, 1])", "m.max((0, 1))", ""),
    ("reduce_max(m, (one,))", "m.max((one,))", ""),
    ("reduce_max(scalar)", "scalar.max()", ""),
    ("reduce_max(m, 1, out=peaks)", "m.max(1, peaks)", ""),
    ("reduce_max(tensor)", "tensor.numpy().max()", "tensor.max()"),
    ("reduce_max(brain_floats)", "", "brain_floats.max()"),
    ("reduce_prod(counts, 1, out=places)", "counts.prod(1, out=places)", ""),
    ("softmax(tensor)", "", "softmax(tensor, -1)"),
    ("softmax(parameter)", "", "softmax(parameter, -1)"),
    ("softmax(tensor, out=tensor_out)", "", "softmax(tensor, -1, out=tensor_out)"),
    ("softmax(x, out=out)", "", "softmax(tensor, -1, out=tensor_out)"),
    ("softmax(out, out=out)", "", "softmax(tensor_out, -1, out=tensor_out)"),
    ("softmax(int_list)", "", "softmax(as_tensor(int_list, dtype=float64), -1)"),
    ("softmax(tensor, beta=next(betas))", "", "softmax(tensor * next(betas), -1)"),
    ("top_k(tensor, 3)", "", "tensor.topk(3)"),
    ("top_k(tensor, next(ks))", "", "tensor.topk(next(ks))"),
    ("top_k(tensor, rank0, largest=False)", "", "tensor.topk(1, largest=False)"),
    ("top_k(tensor, tensor0)", "", "tensor.topk(tensor0)"),
    ("arange(0, 10)", "arange(0, 10)", ""),
    ("arange(0, 1, 0.1)", "arange(0, 1, 0.1)", ""),
    ("arange(0, 10, dtype='int32')", "arange(0, 10, dtype='int32')", ""),
    ("arange(one, 10)", "arange(one, 10)", ""),
    ("arange(rank0, 10)", "arange(rank0, 10)", ""),
    ("arange(tensor0, 10)", "", "arange(tensor0, 10)"),
    ("arange(0, 10, out=out)", "copyto(out, arange(0, 10))", "arange(0, 10, out=tensor_out)"),
    ("scatter_elements(x, picks, news)", "x.copy().put(picks, news)", ""),
    ("scatter_elements(x, [1, 4], [0.5, 2.0])", "x.copy().put([1, 4], [0.5, 2.0])", ""),
    ("scatter_elements(int32s, [1, 4], [5, 2])", "int32s.copy().put([1, 4], [5, 2])", ""),
    ("scatter_elements(out, picks, news, out=out)", "out.put(picks, news)", ""),
    ("scatter_elements(tensor, chosen, tensor)", "", "tensor.scatter(0, chosen, tensor)"),
]


class _Subclass(np.ndarray):
    pass


def _arguments() -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    x = np.random.default_rng(0).random(10, np.float32)
    m, floats, tensor = x.reshape(2, 5), x.tolist(), torch.tensor(x)
    dtypes = "bool", "uint8", "int32", "int64", "float16", "float64"
    return {f"{dtype}s": (x * 9).astype(dtype) for dtype in dtypes} | {
        "x": x,
        "m": m,
        "scalar": x[0],
        "one": np.int64(1),
        "yes": np.True_,
        "rank0": np.array(1),
        "out": x.copy(),
        "places": np.zeros(2, np.int64),
        "peaks": np.zeros(2, np.float32),
        "counts": np.ones((2, 5), np.int64),
        "picks": np.array([1, 4]),
        "news": x[:2],
        "strided": x.repeat(2)[::2],
        "transposed": m.T,
        "read_only": np.frombuffer(x.tobytes(), np.float32),
        "swapped": x.astype(x.dtype.newbyteorder()),
        "unaligned": np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1),
        "subclass": x.view(_Subclass),
        "unmasked": np.ma.array(x),
        "buffer": array.array("f", floats),
        "float_list": floats,
        "int_list": [*range(10)],
        "mixed_list": [*floats[:9], 1],
        "nested_list": m.tolist(),
        "float_tuple": tuple(floats),
        "tensor": tensor,
        "tensor0": torch.tensor(1),
        "tensor_out": tensor.clone(),
        "chosen": torch.arange(10),
        "brain_floats": tensor.bfloat16(),
        "parameter": torch.nn.Parameter(tensor),
        "betas": itertools.count(0.5, 1e-9),
        "ks": itertools.cycle(np.arange(1, 9)),
    }


def _setup(library: str, call: str, threads: int) -> Call:
    module = __import__(library)
    if library == OURS:
        module.set_num_threads(threads)
    names = {
        name: getattr(module, name) for name in re.findall(r"\w+", call) if name in dir(module)
    }
    return eval(f"lambda: {call}", names | _arguments())  # type: ignore[no-any-return]


def measure(race: Race, only: str) -> list[Result]:
    results = []
    for calls in (calls for calls in _CALLS if re.search(only, f"`{calls[0]}`")):
        named = zip((OURS, "numpy", "torch"), calls, strict=True)
        setups = {name: functools.partial(_setup, name, call) for name, call in named if call}
        results.append(race.run(f"`{calls[0]}`", 1, setups))
    return results
