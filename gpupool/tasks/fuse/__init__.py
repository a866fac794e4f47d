"""`@gpupool.fuse`: a NumPy formula as one kernel.

caller   template -> trace (symbols, ufuncs, functions) -> graph -> source
worker   kernel: host steps -> the launch -> host steps
"""

from gpupool.tasks.fuse.template import fuse

__all__ = ["fuse"]
