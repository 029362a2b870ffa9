"""The loader that spares a start from the cache LLVM's linker."""

import ctypes
import sys

import pytest

from lanewise.jit import elf, llvm
from lanewise.jit.targets import portable

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not portable().triple.startswith("x86"), reason="needs x86-64 Linux"
)

TEXT = """
@table = private unnamed_addr constant [3 x i64] [i64 100, i64 200, i64 300]
@given = external global i64
declare i64 @labs(i64) nobuiltin
define i64 @entry(i64 %n) nounwind {
  %at = getelementptr i64, ptr @table, i64 %n
  %constant = load i64, ptr %at
  %imported = load i64, ptr @given
  %called = call i64 @labs(i64 %imported) nobuiltin
  %sum = add i64 %constant, %called
  ret i64 %sum
}"""


def test_constants_imported_data_and_functions_of_the_process():
    given, code = ctypes.c_int64(-7), llvm.object_code(TEXT, portable().machine)
    address, pages = elf.load(code, "entry", {"given": ctypes.addressof(given)})
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
    assert [function(n) for n in range(3)] == [107, 207, 307]
    del pages


def test_what_it_cannot_link_goes_to_llvm():
    assert elf.load(llvm.object_code(TEXT, portable().machine), "entry", {}) is None
    text = TEXT.replace("external global i64", "internal global i64 -1").replace(
        "  ret", "  store i64 %sum, ptr @given\n  ret"
    )
    code = llvm.object_code(text, portable().machine)
    assert elf.load(code, "entry", {}) is None
    library = llvm.Library(code, "entry", {})
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address)
    assert [function(0), function(1)] == [101, 301]
