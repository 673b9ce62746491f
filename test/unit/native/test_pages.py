"""Huge pages are advised for the whole process, so each case has a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
PROGRAM = """
import sys
from pathlib import Path
import jax, jax.numpy as jnp, hlopass

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

def is_advised(array):
    address, is_inside = array.unsafe_buffer_pointer() + array.nbytes // 2, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if "-" in (first := line.split()[0]):
            start, end = (int(own, 16) for own in first.split("-"))
            is_inside = start <= address < end
        elif is_inside and first == "VmFlags:":
            return "hg" in line.split()

hlopass.enable(strict=True, huge_pages=sys.argv[1] == "True")
step, x = jax.jit(lambda x: jnp.cumsum(x, 0)), jnp.ones((4096, 4096))
y = step(x).block_until_ready()
print(is_advised(y), y[-1, -1] == 4096)
before = resident()
for _ in range(20):
    y = step(x).block_until_ready()
print(resident() - before < 2 * x.nbytes)
"""


@pytest.mark.skipif(not MODE.is_file() or "[madvise]" not in MODE.read_text(), reason="huge pages take no advice here")
@pytest.mark.parametrize("is_wanted", [True, False])
def test_large_buffers_are_advised_unless_turned_off_and_are_given_back(is_wanted):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, str(is_wanted)], text=True)
    assert printed.split() == [str(is_wanted), "True", "True"]
