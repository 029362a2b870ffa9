"""The addresses that an OrtValue hands out."""

import ctypes

import numpy as np
import pytest
from support.helpers import model

import lanewise as lw

X = np.arange(12, dtype=np.float32).reshape(3, 4)
LAYOUTS = {
    "transposed": lambda: np.asfortranarray(X),
    "reversed": lambda: X[::-1].copy()[::-1],
    "sliced": lambda: np.repeat(X, 2, 1)[:, ::2],
    "swapped": lambda: X.astype(X.dtype.newbyteorder()),
    "unaligned": lambda: np.frombuffer(bytearray(b" " + X.tobytes()), "f4", offset=1).reshape(3, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_address_holds_the_elements_in_order(layout):
    x, y = (lw.OrtValue.ortvalue_from_numpy(LAYOUTS[layout]()) for _ in "xy")
    array = y.numpy()
    session = lw.InferenceSession(model("g (float[3, 4] x) => (float[3, 4] y) { y = Neg(x) }"))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(array, -X)
    addresses = x.data_ptr(), y.data_ptr()
    assert addresses[0] % 4 == 0
    assert ctypes.string_at(addresses[0], X.nbytes) == X.tobytes()
    x.update_inplace(X + 1)
    session.run_with_iobinding(binding)
    assert ctypes.string_at(addresses[1], X.nbytes) == (-X - 1).tobytes()
    assert (x.data_ptr(), y.data_ptr()) == addresses


def test_an_ordinary_array_is_shared_and_strings_have_no_address():
    assert lw.OrtValue.ortvalue_from_numpy(X).data_ptr() == X.ctypes.data
    with pytest.raises(lw.InvalidInputError, match="numbers"):
        lw.OrtValue.ortvalue_from_numpy(np.array(["a"], object)).data_ptr()
