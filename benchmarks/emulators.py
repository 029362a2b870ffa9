"""Exports a model, links it into a small program, and runs that here, under QEMU or in Node."""

import math
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import node
from lanewise.export import ExportedModel, export_model, targets
from lanewise.jit import llvm
from lanewise.jit.targets import processor

FIRMWARE = Path(__file__).parents[1] / "examples" / "firmware"
# Each board, and the megahertz of its SysTick. With `-icount 0` an instruction takes 1 ns.
BOARDS = {
    "cortex-m0plus": ("mps2-an386", 25),
    "cortex-m4": ("mps2-an386", 25),
    "cortex-m7": ("mps2-an500", 25),
    "cortex-m33": ("mps2-an505", 20),
    "cortex-m55": ("mps3-an547", 32),
}
# For Linux programs: the emulator; the numbers of read, write and exit; and the machine code of
# `syscall(a, b, c, number)`: move the number into place, trap, return.
_AARCH64 = (63, 64, 93), (0xAA0303E8, 0xD4000001, 0xD65F03C0)
_LINUX = {
    "aarch64": (["qemu-aarch64", "-cpu", "cortex-a53"], *_AARCH64),
    "aarch64-dotprod": (["qemu-aarch64", "-cpu", "cortex-a76"], *_AARCH64),
    "aarch64-i8mm": (["qemu-aarch64", "-cpu", "max,sve=off,pauth=off"], *_AARCH64),
    "riscv32": (["qemu-riscv32"], (63, 64, 93), (0x00068893, 0x00000073, 0x00008067)),
}
_FILL = 0xA5  # in the arena at the start, and in the margins that no run may write to
_MARGIN = 64

# Both programs read records of inputs, and for each write three words (status, ticks, stack
# bytes) and then their memory: the outputs, their shapes and the arena, each before a margin.
_C_PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "net.h"
#define WORD(address) (*(volatile uint32_t *)(address))
static _Alignas(64) char in[IN_BYTES + 1], out[OUT_BYTES];

int main(void) {
    FILE *inputs = fopen("inputs.bin", "rb"), *outputs = fopen("outputs.bin", "wb");
    memset(out, FILL, sizeof out);
    net_init(out + ARENA);
    while (fread(in, IN_BYTES, 1, inputs)) {
        uint32_t report[3] = {0};
#ifdef __thumb__
        volatile uint8_t *top;
        __asm__ volatile("mov %0, sp" : "=r"(top));
        for (int depth = 1; depth <= 65536; depth++) top[-depth] = FILL;
        WORD(0xE000E014) = 0xFFFFFF; /* SysTick counts down from here */
        WORD(0xE000E018) = 0;
        WORD(0xE000E010) = 5;
#ifdef __ARM_ARCH_6M__
        WORD(0xE000ED14) |= 8; /* trap unaligned accesses, as this processor does */
#endif
#endif
        report[0] = net_run(out + ARENA ARGUMENTS);
#ifdef __thumb__
        report[1] = -WORD(0xE000E018) & 0xFFFFFF;
        for (report[2] = 65536; report[2] && *(top - report[2]) == FILL;) report[2]--;
#endif
        fwrite(report, sizeof report, 1, outputs);
        fwrite(out, sizeof out, 1, outputs);
    }
    return fclose(outputs);
}
"""
# No C compiler for these is needed, and no library: nothing else is there to link against.
_IR_PROGRAM = """
@in = global [IN_BYTES x i8] zeroinitializer, align 64
@out = global [OUT_BYTES x i8] zeroinitializer, align 64
@report = global [3 x i32] zeroinitializer
@syscall = constant [3 x i32] [SYSCALL], section ".text.syscall", align 4
declare void @net_init(ptr)
declare i32 @net_run(ptr PARAMETERS)

define void @_start() {
  call ptr @memset(ptr @out, i32 FILL, WORD OUT_BYTES)
  %arena = getelementptr i8, ptr @out, WORD ARENA
  call void @net_init(ptr %arena)
  br label %next
next:
  %count = call WORD @syscall(WORD 0, ptr @in, WORD IN_BYTES, WORD READ)
  %more = icmp sgt WORD %count, 0
  br i1 %more, label %run, label %end
run:
  %status = call i32 @net_run(ptr %arena ARGUMENTS)
  store i32 %status, ptr @report
  call WORD @syscall(WORD 1, ptr @report, WORD 12, WORD WRITE)
  call WORD @syscall(WORD 1, ptr @out, WORD OUT_BYTES, WORD WRITE)
  br label %next
end:
  call WORD @syscall(WORD 0, ptr null, WORD 0, WORD EXIT)
  unreachable
}
"""
_IR_BYTE_LOOP = """
define ptr @{name}(ptr %to, {second} %from, WORD %count) noinline {{
start:
  br label %test
test:
  %i = phi WORD [0, %start], [%after, %step]
  %more = icmp ult WORD %i, %count
  br i1 %more, label %step, label %end
step:
  {fetch}
  %place = getelementptr i8, ptr %to, WORD %i
  store volatile i8 %byte, ptr %place
  %after = add WORD %i, 1
  br label %test
end:
  ret ptr %to
}}
"""
_IR_MEMORY = _IR_BYTE_LOOP.format(
    name="memset", second="i32", fetch="%byte = trunc i32 %from to i8"
) + _IR_BYTE_LOOP.format(
    name="memcpy",
    second="ptr",
    fetch="%at = getelementptr i8, ptr %from, WORD %i\n  %byte = load i8, ptr %at",
)


@dataclass
class Run:
    """One call of `net_run`. Only boards count instructions and measure the stack."""

    status: int
    outputs: list[np.ndarray]
    instructions: int
    stack_bytes: int


def missing(target):
    """What this machine lacks to run an object for `target`, or an empty string."""
    if target in BOARDS:
        tools = ["arm-none-eabi-gcc", "qemu-system-arm"]
    elif target == "wasm32":
        return "" if node.is_installed() else "Node 20.16 or later"
    elif target in _LINUX:
        tools = ["ld.lld", _LINUX[target][0][0]]
    else:
        tools, wanted = ["cc"], targets.find(target, None)[0].target.features
        if target != "host" and (
            platform.system() != "Linux" or not wanted <= processor().features
        ):
            return f"Linux on an {target} processor"
    return " and ".join(tool for tool in tools if not shutil.which(tool))


def _call(folder, *command, **streams):
    done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, timeout=300, **streams)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stderr.decode()}")


def _places(sizes):
    """Where each part starts, and the end. A margin follows each."""
    return np.cumsum([0, *(-(-size // 64) * 64 + _MARGIN for size in sizes)]).tolist()


def _filled(text, words):
    for name, value in words.items():
        text = text.replace(name, str(value))
    return text


def _run_c(folder, exported, arguments, words):
    listed = "".join(f", (void *)({array} + {start})" for array, start in arguments)
    (folder / "main.c").write_text(_filled(_C_PROGRAM, {**words, "ARGUMENTS": listed}))
    sources = "-O1", "-Wall", "-Werror", "main.c", "net.o", "-o", "main"
    if exported.target not in BOARDS:
        _call(folder, "cc", *sources)
        _call(folder, folder / "main")
        return
    start = "-nostartfiles", "--specs=rdimon.specs", "-T", FIRMWARE / "board.ld"
    if exported.target == "cortex-m33":
        start = "-Wl,--defsym=flash_start=0x10000000,--defsym=ram_start=0x38000000", *start
    flags = *exported.compiler_flags.split(), "-Wl,-z,noexecstack"
    _call(folder, "arm-none-eabi-gcc", *flags, *start, FIRMWARE / "startup.c", *sources)
    board = "-M", BOARDS[exported.target][0], "-nographic", "-semihosting", "-icount", "0"
    _call(folder, "qemu-system-arm", *board, "-kernel", "main", stdin=subprocess.DEVNULL)


def _run_linux(folder, exported, arguments, words):
    emulator, numbers, syscall = _LINUX[exported.target]
    target = targets.find(exported.target, exported.float_abi)[0].target
    words = {
        **words,
        **dict(zip(("READ", "WRITE", "EXIT"), numbers, strict=True)),
        "SYSCALL": ", ".join(f"i32 {code}" for code in syscall),
        "PARAMETERS": ", ptr" * len(arguments),
        "ARGUMENTS": "".join(f", ptr getelementptr (i8, ptr @{a}, i32 {s})" for a, s in arguments),
        "WORD": f"i{target.pointer_bits}",
    }
    text = _filled(_IR_PROGRAM + _IR_MEMORY, words)
    (folder / "main.o").write_bytes(llvm.object_code(text, target.machine))
    _call(folder, "ld.lld", "main.o", "net.o", "-o", "main")
    with (folder / "inputs.bin").open("rb") as source, (folder / "outputs.bin").open("wb") as sink:
        _call(folder, *emulator, "main", stdin=source, stdout=sink)


def _run_script(process, arrays):
    try:
        return Run(0, process.run(arrays), 0, 0)
    except node.ScriptError as error:
        if (status := error.args[1]) is None:  # such as a trap
            raise
        return Run(status, [], 0, 0)


def run(model, target, calls, folder, **options) -> tuple[ExportedModel, list[Run]]:
    """Export `model`, and call it with each list of inputs in `calls`, in one arena."""
    folder = Path(folder)
    exported = export_model(model, folder, target=target, **options)
    if target == "wasm32":
        process = node.Node(exported)
        return exported, [_run_script(process, arrays) for arrays in calls]
    shapes = [8 * len(tensor.shape) for tensor in exported.outputs if tensor.varies]
    sizes = [*(tensor.bytes for tensor in exported.outputs), *shapes, exported.arena_bytes]
    ins, outs = _places([tensor.bytes for tensor in exported.inputs] or [0]), _places(sizes)
    records = np.zeros((len(calls), ins[-1]), np.uint8)
    for record, arrays in zip(records, calls, strict=True):
        for start, array, tensor in zip(ins, arrays, exported.inputs, strict=False):
            record[start : start + tensor.bytes] = np.frombuffer(array.tobytes(), np.uint8)
    records.tofile(folder / "inputs.bin")
    arguments = [("in", s) for s in ins[: len(exported.inputs)]] + [("out", s) for s in outs[:-2]]
    words = {"IN_BYTES": ins[-1], "OUT_BYTES": outs[-1], "ARENA": outs[-2], "FILL": _FILL}
    (_run_linux if target in _LINUX else _run_c)(folder, exported, arguments, words)
    runs = []
    for record in np.fromfile(folder / "outputs.bin", np.uint8).reshape(len(calls), 12 + outs[-1]):
        (status, ticks, stack), memory = record[:12].view(np.uint32).tolist(), record[12:]
        for start, size, stop in zip(outs, sizes, outs[1:], strict=False):
            if (memory[start + size : stop] != _FILL).any():
                raise RuntimeError("the model wrote past an output or its arena")
        outputs, shape_starts = [], iter(outs[len(exported.outputs) :])
        for start, tensor in zip(outs, exported.outputs, strict=False):
            shape, flat = (
                tensor.shape,
                memory[start : start + tensor.bytes].view(tensor.dtype.numpy),
            )
            if tensor.varies and not status:
                shape = memory[next(shape_starts) :][: 8 * len(shape)].view(np.int64).tolist()
            outputs.append(flat[: math.prod(shape)].reshape(shape).copy())
        instructions = ticks * 1000 // BOARDS[target][1] if target in BOARDS else 0
        runs.append(Run(status, outputs, instructions, stack))
    return exported, runs
