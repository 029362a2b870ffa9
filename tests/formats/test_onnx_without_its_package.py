"""The reader uses onnx's messages alone. The package itself is the oracle."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.helpers import model

import lanewise as lw
from lanewise.dtypes import BY_ONNX_CODE, STRING
from lanewise.formats.external import Folder
from lanewise.formats.onnx import schemas, tensors


def test_the_table_of_schemas_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "list_schemas.py")
    assert script["current_table"]() == schemas.TABLE, "run python scripts/list_schemas.py"


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("code", [code for code, t in BY_ONNX_CODE.items() if t is not STRING])
def test_tensors_hold_what_onnx_reads(code, raw, rng):
    dtype = BY_ONNX_CODE[code]
    values = rng.uniform(max(dtype.lowest, -1e18), min(dtype.largest, 1e19), (3, 4))
    values = values.round().astype(dtype.numpy)
    tensor = (
        numpy_helper.from_array(values) if raw else helper.make_tensor("", code, [3, 4], values)
    )
    found, expected = tensors.to_array(tensor, Folder(None)), numpy_helper.to_array(tensor)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_a_tensor_with_too_few_elements_is_refused():
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[2, 3], float_data=[1, 2])
    with pytest.raises(lw.InvalidModelError, match=r"w.* 2 elements for the shape \[2, 3\]"):
        tensors.to_array(tensor, Folder(None))


def test_a_session_imports_neither_onnx_nor_ml_dtypes(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(
        model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2]))
    )
    script = f"""
import os, sys, numpy as np, lanewise as lw
os.environ["LANEWISE_CACHE_DIR"] = {str(tmp_path)!r}
(y,) = lw.InferenceSession({str(path)!r}).run(None, dict(x=np.float32([3, 5])))
print(y.tolist(), "onnx" in sys.modules, "ml_dtypes" in sys.modules)
import onnx
onnx.checker.check_model(onnx.load({str(path)!r}))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "[4.0, 7.0] False False"
