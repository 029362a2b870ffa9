"""AArch64 instructions for one call, counted under QEMU. These are instructions, not cycles.

LANEWISE_ARM_DIR=DIR .ci/arm --version      # installs an emulated Python in DIR
LANEWISE_ARM_DIR=DIR python -m benchmarks.instructions [MODEL[:CASE]]... [--out FILE]

It counts an exported object at each level, and a session with one thread at the last.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import exports, harness, models

LEVELS = "aarch64", "aarch64-dotprod", "aarch64-i8mm"
MODELS = "kws_ref_model", "pretrainedResnet_quant", "pretrainedResnet", "minilm-int8:1x5"
# Prints the count so far whenever the guest asks for its parent's number.
_PLUGIN = r"""
#include <stdio.h>
int qemu_plugin_version = 1;
static unsigned long count;
unsigned long qemu_plugin_tb_n_insns(void *);
void qemu_plugin_register_vcpu_tb_exec_inline(void *, int, void *, unsigned long);
void qemu_plugin_register_vcpu_tb_trans_cb(unsigned long, void *);
void qemu_plugin_register_vcpu_syscall_cb(unsigned long, void *);

static void translated(unsigned long id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, 0, &count, qemu_plugin_tb_n_insns(block));
}
static void called(unsigned long id, unsigned processor, long number) {
    if (number == 173) dprintf(1, "counted %lu\n", count);
}
int qemu_plugin_install(unsigned long id) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    qemu_plugin_register_vcpu_syscall_cb(id, called);
    return 0;
}
"""
_REPEATS = 3  # the least counts: other threads may be busy during some


def serve():
    """In the emulated process."""
    for setup, *arguments in pickle.load(sys.stdin.buffer):
        call = setup(*arguments)
        call()
        for _ in range(_REPEATS):
            os.getppid()
            call()
            os.getppid()


def count(calls, level, folder):
    """The instructions of each call, which is given as a function that makes it, with arguments."""
    plugin = folder / "count.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", plugin], input=_PLUGIN.encode(), check=True
    )
    python = Path(os.environ["LANEWISE_ARM_DIR"], "python", "bin", "emulated")
    settings = {"QEMU_CPU": "max,sve=off,pauth=off", "QEMU_PLUGIN": str(plugin)}
    settings["LANEWISE_CPU"] = level
    settings["PYTHONPATH"] = str(Path(sys.modules["lanewise"].__file__).parents[1])
    command = python, "-c", "from benchmarks.instructions import serve; serve()"
    printed = subprocess.check_output(command, input=pickle.dumps(calls), env=os.environ | settings)
    marks = [int(number) for number in re.findall(rb"counted (\d+)", printed)]
    spans = [stop - start for start, stop in zip(marks[::2], marks[1::2], strict=True)]
    assert len(spans) == _REPEATS * len(calls)
    return [min(spans[first : first + _REPEATS]) for first in range(0, len(spans), _REPEATS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--level", action="append", choices=LEVELS)
    parser.add_argument("--out", type=Path, help="a Markdown file for the results")
    options, rows = parser.parse_args(), []
    levels = options.level or LEVELS
    for name, path, cases in models.chosen(options.models):
        for case, feeds in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                objects = [exports.export_for(feeds, path, Path(folder, n), n) for n in levels]
                calls = [(exports.object_call, exported, feeds) for exported in objects]
                counts = count(
                    [*calls, (exports.session_call, path, feeds)], levels[-1], Path(folder)
                )
            ratio = f"{counts[-2] / counts[-1]:.2f}"
            rows.append([f"{name}:{case}", *(f"{number:,}" for number in counts), ratio])
            print(*rows[-1], flush=True)
    if options.out:
        header = ["Case", *levels, f"Session, {levels[-1]}", "Object over session"]
        emulator = subprocess.check_output(["qemu-aarch64", "--version"], text=True).split()[2]
        title = f"Instructions counted by QEMU {emulator}, not cycles."
        harness.write(options.out, title, harness.markdown(header, rows))


if __name__ == "__main__":
    main()
