"""Check that kernels ask for huge pages under their program's buffers, and that nothing else in the process changes.

Memory is *advised* once `madvise` has asked for huge pages for it. That cannot be undone, so each case runs in a
process of its own.
"""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the cases read glibc's behaviour")
MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
takes_advice = pytest.mark.skipif(not MODE.is_file(), reason="huge pages take no advice here")
# Each script starts with this. `advised` returns the address ranges that Linux flags `hg`, and `step` runs a kernel.
PRELUDE = """
import resource
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np, hlopass

def advised():
    ranges = []
    for line in Path("/proc/self/smaps").read_bytes().splitlines():
        if b"-" in (first := line.split()[0]):
            bounds = [int(number, 16) for number in first.split(b"-")]
        elif first == b"VmFlags:" and b"hg" in line.split():
            ranges.append(range(*bounds))
    return ranges

def is_advised(array):
    return any(array.unsafe_buffer_pointer() + array.nbytes // 2 in span for span in advised())

step, x = jax.jit(lambda x: jnp.cumsum(x, 0)), jnp.ones((4096, 4096))
"""


def words_printed_by(script, **environment):
    """Run `script` in a new process, and return the words that it prints. Any `environment` replaces the
    inherited one.
    """
    return subprocess.check_output([sys.executable, "-c", PRELUDE + script], text=True, env=environment or None).split()


@pytest.mark.slow
@takes_advice
def test_only_a_kernels_program_is_advised_and_a_block_restores_the_options():
    script = """
def report():
    print(is_advised(step(x).block_until_ready()), is_advised((x + 1).block_until_ready()))

hlopass.enable(strict=True, huge_pages=False)
with hlopass.enable(strict=True, huge_pages=True):
    report()
report()
hlopass.enable(strict=True)
hlopass.check(step, x[:64], huge_pages=False)
report()
"""
    words = words_printed_by(script)
    assert words[:4] + words[-2:] == ["True", "False", "False", "False", "True", "False"]


@takes_advice
def test_from_the_second_run_on_the_first_kernel_advises_the_whole_block():
    script = """
sizes = []

@jax.jit
def program(x):
    first = jnp.cumsum(x, 0)
    jax.experimental.io_callback(lambda _: sizes.append(sum(map(len, advised()))), None, first[0, 0], ordered=True)
    totals = [first]
    for _ in range(19):
        totals.append(jnp.cumsum(totals[-1] * 1e-3, 0))
    return sum(total * totals[-1] for total in totals)[0]

hlopass.enable(strict=True)
x = x[:192].block_until_ready()
before = sum(map(len, advised()))
for _ in range(2):
    jax.block_until_ready(program(x)), jax.effects_barrier()
block = program.lower(x).compile().memory_analysis().temp_size_in_bytes
print(block >> 20, *(round((size - before) / block, 1) for size in sizes))
"""
    block, first, second = map(float, words_printed_by("import jax.experimental" + script))
    assert block > 32 and first < 0.2 and 0.9 <= second <= 1.2


@takes_advice
def test_a_gap_between_results_is_not_bridged_and_one_between_temporaries_is():
    script = """
import ctypes, mmap
hlopass.enable(strict=True)

@jax.jit
def with_temporaries(x):
    # XLA's own op writes the tensor that lies between the two kernels' results, and all three are live at once.
    tensors = jnp.cumsum(x, 0), jnp.sort(x[:2500], 1), jnp.cumsum(x[:2440], 0)
    first, middle, last = jax.lax.optimization_barrier(tensors)
    total = (jnp.sort(first[::500], 1).sum() + middle[::9].sum()) * last[::7].sum()
    jax.experimental.io_callback(lambda _: sizes.append(sum(map(len, advised()))), None, total, ordered=True)

sizes = []
x = x[:2560].block_until_ready()
before = sum(map(len, advised()))
for _ in range(2):
    with_temporaries(x), jax.effects_barrier()
print(sizes[-1] - before > 2.8 * x.nbytes)

# Two results reuse holes with a mapping of ours between them.
with_results = jax.jit(lambda x: (jnp.cumsum(x, 0), jnp.cumprod(x, 0))).lower(x).compile()
mappings = [mmap.mmap(-1, x.nbytes + (1 << 16), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) for _ in range(3)]
start = ctypes.addressof(ctypes.c_char.from_buffer(mappings[1]))
mappings[0].close(), mappings[2].close()
for _ in range(3):
    jax.block_until_ready(with_results(x))
print(any(span.start < start + x.nbytes and start < span.stop for span in advised()))
"""
    assert words_printed_by("import jax.experimental" + script) == ["True", "False"]


@takes_advice
def test_no_advice_reaches_a_mapping_between_a_programs_buffers():
    script = """
import ctypes, mmap
hlopass.enable(strict=True)
mappings, arrays = [], []
for _ in range(6):
    # Linux places each new mapping under the last, so ours lies between the operand and the result.
    x = jnp.ones((2560, 4096)).block_until_ready()
    mappings.append(mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    arrays += [x, step(x).block_until_ready()]
starts = [ctypes.addressof(ctypes.c_char.from_buffer(mapping)) for mapping in mappings]
print(any(span.start < start + (8 << 20) and start < span.stop for start in starts for span in advised()))
print(any(map(is_advised, arrays[::2])), all(map(is_advised, arrays[1::2])))
"""
    assert words_printed_by(script) == ["False", "False", "True"]


def test_freed_buffers_go_back_to_the_system_and_any_allocator_works():
    script = """
import mmap, os, tempfile
def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

with tempfile.TemporaryDirectory() as folder, open(os.fsencode(folder) + b"/caf\\xe9.bin", "w+b") as file:
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 0)
    hlopass.enable(strict=True)
    print(step(x)[-1, -1])
    before = resident()
    for _ in range(4):
        step(x).block_until_ready()
    step(x[:1]).block_until_ready()
    print(resident() - before < x.nbytes / 2)
"""
    checked = {"MALLOC_CHECK_": "3", "LD_PRELOAD": "libc_malloc_debug.so.0", "JAX_PLATFORMS": "cpu"}
    assert words_printed_by(script, **checked) == ["4096.0", "True"]
