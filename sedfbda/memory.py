"""The one process-wide setting. The command makes it, and the library only when asked."""

import ctypes
import platform

# The parameters of glibc's mallopt.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4


def keep_freed_memory(training: bool = False) -> None:
    """Have glibc keep freed memory for reuse. Otherwise every batch on a CPU pays page faults for its activations anew.

    For inference it keeps at most 256 MB, in blocks of under 32 MB. For `training` it keeps blocks of any size.
    It lasts until the process ends, and does nothing where there is no glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if training:
        mallopt(TRIM_THRESHOLD, 2**31 - 1)
        mallopt(MMAP_MAX, 0)
    else:
        mallopt(TRIM_THRESHOLD, 2**28)
        mallopt(MMAP_THRESHOLD, 2**25)
