"""A pool over many machines. Dask does the networking, the scheduling and the recovery.

caller                          Dask's scheduler        each Dask worker
ClusterPool -> rows -> dispatcher --- a chunk is a Dask task ---> Machine -> its local Pool
"""

from gpupool.dask.pool import ClusterPool

__all__ = ["ClusterPool"]
