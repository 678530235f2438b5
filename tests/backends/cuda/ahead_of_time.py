"""Compile what the back end launches, for a GPU that is not there, and read the machine code."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@contextmanager
def compiling(capability):
    """Inside, a launch specialises and compiles as on a GPU, but runs nothing. Yields the kernels by hash."""
    kernels, run = {}, jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(self, *args, grid, warmup, **options):
        assert len(grid) == 1  # the other axes end at 65,535
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels


def resources(kernel, folder):
    """The registers of a thread, and its bytes of stack, which is where spilled registers go."""
    path = folder / "kernel.cubin"
    path.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def most_products_in_a_loop(kernel):
    """Of the `for` loops, which Triton pipelines. Two products with one sum there go wrong on sm_100."""
    loops = re.findall(r"^( +)\S.*scf\.for .*\n((?:\1 .*\n)+)", kernel.asm["ttir"], re.MULTILINE)
    assert len(loops) or "scf.for" not in kernel.asm["ttir"]
    return max((body.count("tt.dot ") for _, body in loops), default=0)


def chained_products(kernel):
    """The products whose result is the starting sum of another."""
    products = re.findall(r"(%\w+) = tt\.dot %\w+, %\w+, (%\w+)", kernel.asm["ttir"])
    assert products
    return {result for result, _ in products} & {start for _, start in products}
