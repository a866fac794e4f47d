"""The Laplacian of a periodic 3-D volume, from one file to another, in bounded memory.

Usage: python examples/stencil_files.py [side of the cube]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from scipy import ndimage

import gpupool

MEMORY_LIMIT = 16 << 20

# The kernel treats its block as a whole periodic volume. That is wrong only in the block's first
# and last plane, which are the halo and are thrown away.
laplacian = gpupool.Kernel(
    """
    #define AT(z, y, x) (((z) % nz * ny + (y) % ny) * nx + (x) % nx)

    kernel void laplacian(global const float *u, global float *result) {
        size_t x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
        size_t nx = get_global_size(0), ny = get_global_size(1), nz = get_global_size(2);
        result[AT(z, y, x)] = u[AT(z + 1, y, x)] + u[AT(z + nz - 1, y, x)]
                            + u[AT(z, y + 1, x)] + u[AT(z, y + ny - 1, x)]
                            + u[AT(z, y, x + 1)] + u[AT(z, y, x + nx - 1)] - 6 * u[AT(z, y, x)];
    }
    """,
    grid=lambda u: u.shape[::-1],
)


def main(side: int = 256) -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        volume, result = (
            open_memmap(Path(folder, name), "w+", np.float32, (side, side, side))
            for name in ("volume.npy", "laplacian.npy")
        )
        rng = np.random.default_rng(0)
        for plane in volume:
            plane[:] = rng.random(plane.shape, np.float32)

        with gpupool.Pool(memory_limit=MEMORY_LIMIT) as pool:
            pool.map_blocks(laplacian, volume, halo=1, boundary="wrap", out=result, progress=True)

        for z, plane in enumerate(result):
            slab = volume.take([z - 1, z, z + 1], axis=0, mode="wrap")
            np.testing.assert_allclose(plane, ndimage.laplace(slab, mode="wrap")[1], atol=1e-5)
    print(
        f"{volume.nbytes >> 20} MiB under a memory limit of {MEMORY_LIMIT >> 20} MiB: "
        "every plane agrees with SciPy"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
