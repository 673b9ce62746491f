"""The allocator's wrappers serve the whole process, so each case has a process of its own."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the wrappers need glibc")
MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
START = """
import resource, time
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np, hlopass

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

def is_advised(array):
    address, is_inside = array.unsafe_buffer_pointer() + array.nbytes // 2, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if "-" in (first := line.split()[0]):
            start, end = (int(own, 16) for own in first.split("-"))
            is_inside = start <= address < end
        elif is_inside and first == "VmFlags:":
            return "hg" in line.split()

step, x = jax.jit(lambda x: jnp.cumsum(x, 0)), jnp.ones((4096, 4096))
"""


def printed(options, script):
    program = f"{START}hlopass.enable(strict=True, {options})\n{script}"
    return subprocess.check_output([sys.executable, "-c", program], text=True, timeout=300).split()


@pytest.mark.skipif(not MODE.is_file() or "[madvise]" not in MODE.read_text(), reason="huge pages take no advice here")
@pytest.mark.parametrize("is_wanted", [True, False])
def test_large_buffers_are_advised_unless_turned_off(is_wanted):
    script = "y = step(x).block_until_ready(); print(is_advised(y), y[-1, -1] == 4096)"
    assert printed(f"huge_pages={is_wanted}", script) == [str(is_wanted), "True"]


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_run_reuses_the_buffers_of_the_last_unless_turned_off(is_wanted):
    script = """
counts = []
for _ in range(10):
    before = faults()
    step(x).block_until_ready()
    counts.append(faults() - before)
print(min(counts) < x.nbytes >> 22)
"""
    assert printed(f"huge_pages=False, reuse_buffers={is_wanted}", script) == [str(is_wanted)]


def test_kept_buffers_do_not_add_up_and_are_given_back_at_rest():
    script = """
step(x).block_until_ready()
fills = [jax.jit(lambda a, n=n: jnp.full((n << 18,), a)).lower(1.0).compile() for n in range(64, 160, 8)]
before, most = resident() - x.nbytes, 0
for fill in fills * 2:
    fill(1.0).block_until_ready()
    most = max(most, resident() - before)
deadline = time.time() + 60
while resident() - before > 100 << 20 and time.time() < deadline:
    time.sleep(0.1)
print(most < 3 * 160 << 20, resident() - before <= 100 << 20)
"""
    assert printed("", script) == ["True", "True"]


def test_threads_that_allocate_at_once_never_share_a_buffer():
    script = """
from concurrent.futures import ThreadPoolExecutor
step(x).block_until_ready()
fill = jax.jit(jnp.full, static_argnums=0)

def work(seed):
    rng, held, is_right = np.random.default_rng(seed), [], True
    for value in range(1000 * seed, 1000 * seed + 150):
        held.append((fill(int(rng.choice([1, 1, 2, 3, 5, 40])) << 18, value), value))
        if len(held) > 3:
            array, expected = held.pop(rng.integers(4))
            is_right &= bool((np.asarray(array) == expected).all())
    return is_right

print(all(ThreadPoolExecutor(4).map(work, range(4))))
"""
    assert printed("", script) == ["True"]
