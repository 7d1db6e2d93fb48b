import os
import stat

from serving_kernels.tooling import write_atomically
from tests.support import python

# Root may read anything, so the process gives up its capabilities. It can still read the files that it owns.
WITHOUT_A_HOME = """
import ctypes, warnings
header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, none) == 0
import torch, serving_kernels as sk
x = torch.empty(4, 8, 7168, dtype=torch.bfloat16, device="meta")
with sk.runtime.compile_only("sm_90") as compiled, warnings.catch_warnings(record=True) as warned:
    sk.sum_reduce(x, backend="cuda")
    print(len(compiled), [str(warning.message)[-57:] for warning in warned])
    print(sk.runtime.tuned_choice("sum_reduce", "sm_90", dict(itemsize=2, top_k=8, hidden=7168, tokens=4)).origin)
    sk.sum_reduce(x, backend="triton")
"""


def test_with_an_unreadable_home_the_shipped_table_serves_and_each_cache_names_its_variable(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SERVING", "XDG", "TRITON"))}
    done = python("-c", WITHOUT_A_HOME, env=kept | {"HOME": str(home)}, check=False)
    home.chmod(0o700)
    compiled, origin = done.stdout.splitlines()
    assert compiled.startswith("1 [")
    assert compiled.count("set SERVING_KERNELS_CACHE") == compiled.count("', '") + 1
    assert "reduce/tuned/sm_90.json" in origin
    assert done.stderr.count("set TRITON_CACHE_DIR") == 1


def test_a_write_goes_through_a_link_and_keeps_the_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch()
    real.chmod(0o660)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o660)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"new")
    assert (pipe.is_fifo(), os.read(reader, 10)) == (True, b"new")
    os.close(reader)
