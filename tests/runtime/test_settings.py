"""The default threads and memory, under made-up trees of control groups."""

import os
import sys

import pytest

from lanewise.runtime import settings

V1_MEMORY = "memory.limit_in_bytes"


def v1_cpu(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


TREES = {
    "a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 5000}),
    "the tightest of the groups above": (
        "0::/slurm/job:1/step",
        {
            "slurm/cpu.max": "800000 100000",
            "slurm/memory.max": 5000,
            "slurm/job:1/cpu.max": "150000 50000",
            "slurm/job:1/memory.max": 9000,
            "slurm/job:1/step/cpu.max": "max 100000",
            "slurm/job:1/step/memory.max": "max",
            "slurm/other/cpu.max": "1 100000",
            "step/memory.max": 1,
        },
    ),
    "v1, with a group for each controller": (
        "7:cpuset:/x\n5:memory:/m/n\n4:cpu,cpuacct:/c\n1:name=systemd:/x\n0::/x",
        v1_cpu("cpu,cpuacct", -1)
        | v1_cpu("cpu,cpuacct/c", 300000)
        | v1_cpu("cpu,cpuacct/x", 1)
        | {f"memory/m/{V1_MEMORY}": 5000, f"memory/m/n/{V1_MEMORY}": 2**63 - 4096},
    ),
    "v1, in a container that sees only its part": (
        "5:memory:/docker/abc/job\n4:cpuacct,cpu:/docker/abc",
        v1_cpu("cpu", 300000) | {f"memory/{V1_MEMORY}": 9000, f"memory/job/{V1_MEMORY}": 5000},
    ),
    "no /proc": (None, {"cpu.max": "300000 100000", f"memory/{V1_MEMORY}": 5000}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize("tree", TREES)
def test_limits_of_control_groups(tree, tmp_path, monkeypatch):
    membership, files = TREES[tree]
    for name, content in files.items():
        (path := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    if membership:
        (tmp_path / "membership").write_text(f"{membership}\n")
    monkeypatch.setattr(settings, "_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(settings, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (settings.available_threads(), settings.available_memory.__wrapped__()) == (3, 5000)


@pytest.mark.skipif(sys.platform != "win32", reason="asks Windows")
def test_the_memory_of_a_windows_machine():
    import ctypes

    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    assert ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    assert settings.available_memory() == pytest.approx(status[1], rel=0.01)
