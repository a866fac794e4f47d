"""Two co-rotating vortices, as vortex particles, in independent 2-D slices: one actor for each.

The slices differ in how far apart the vortices start, which decides whether they merge. The
vorticity is saved as vorticity.png. With --deadlock, a worker freezes midway as it would inside a
driver, and the result is compared with an undisturbed run's.
"""

import argparse
import ctypes
import tempfile
from pathlib import Path

import numpy as np
import pyopencl.array as cla
from matplotlib.figure import Figure

import gpupool

CORE = 0.15  # the radius over which a particle's vorticity is spread
DT = 0.1
REACH, PIXELS = 5.0, 240  # of the picture
DISTANCES = [2.6, 3.0, 3.4, 4.2]  # between the centres of two vortices of radius 1

SOURCE = """
// One Euler step from `start`, at the velocity that the particles have at `xy` (Biot-Savart).
kernel void advance(global const float2 *start, global const float2 *xy,
                    global const float *circulation, global float2 *moved, float dt) {
    int i = get_global_id(0), n = get_global_size(0);
    float u = 0, v = 0;
    for (int j = 0; j < n; j++) {
        float dx = xy[i].x - xy[j].x, dy = xy[i].y - xy[j].y;
        float swirl = circulation[j] / (dx * dx + dy * dy + CORE * CORE);
        u -= swirl * dy;
        v += swirl * dx;
    }
    moved[i] = start[i] + dt / (2 * M_PI_F) * (float2)(u, v);
}

// The curl of that velocity, on a square grid.
kernel void vorticity(global const float2 *xy, global const float *circulation, int n,
                      global float *image, float reach) {
    int column = get_global_id(0), row = get_global_id(1), side = get_global_size(0);
    float2 here = reach * (2 * (float2)(column + 0.5f, row + 0.5f) / side - 1);
    float sum = 0;
    for (int j = 0; j < n; j++) {
        float spread = dot(here - xy[j], here - xy[j]) + CORE * CORE;
        sum += circulation[j] / (spread * spread);
    }
    image[row * side + column] = sum * CORE * CORE / M_PI_F;
}
"""


class Slice:
    """Its arrays stay on the device. Nothing here knows of checkpoints."""

    @gpupool.on_device
    def __init__(self, xy: cla.Array, circulation: cla.Array) -> None:
        self.xy, self.circulation = xy, circulation
        self.halfway, self.moved = cla.empty_like(xy), cla.empty_like(xy)
        self.queue = gpupool.current().queue
        self.program = gpupool.current().build(SOURCE, f"-DCORE={CORE}f")

    def step(self, dt: float) -> None:
        """The midpoint rule."""
        self._advance(self.xy, self.halfway, dt / 2)
        self._advance(self.halfway, self.moved, dt)
        self.xy, self.moved = self.moved, self.xy

    def _advance(self, at: cla.Array, to: cla.Array, dt: float) -> None:
        buffers = (self.xy.data, at.data, self.circulation.data, to.data)
        self.program.advance(self.queue, self.circulation.shape, None, *buffers, np.float32(dt))

    def positions(self) -> cla.Array:
        return self.xy

    def vorticity(self) -> cla.Array:
        image = cla.empty(self.queue, (PIXELS, PIXELS), np.float32)
        particles = (self.xy.data, self.circulation.data, np.int32(len(self.xy)))
        self.program.vorticity(
            self.queue, image.shape, None, *particles, image.data, np.float32(REACH)
        )
        return image

    def deadlock_once(self, marker: Path) -> None:
        """Take one lock twice while holding the GIL, unless this has been done before."""
        if not marker.exists():
            marker.touch()
            mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)


def two_vortices(distance: float, count: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Two discs of vorticity 1, each evenly filled with a sunflower of particles."""
    n = np.arange(count) + 0.5
    radius, angle = np.sqrt(n / count), n * np.pi * (3 - np.sqrt(5))
    disc = np.column_stack([radius * np.cos(angle) + distance / 2, radius * np.sin(angle)])
    return np.vstack([disc, -disc]).astype(np.float32), np.full(2 * count, np.pi / count, "f4")


def simulate(pool: gpupool.Pool, steps: int, deadlock: bool = False) -> np.ndarray:
    """The vorticity of each slice in the end."""
    durable = pool.options(checkpoint_every=50)
    slices = [durable.actor(Slice, *two_vortices(distance)) for distance in DISTANCES]
    with tempfile.TemporaryDirectory() as folder:
        calls = []
        for step in range(steps):
            calls += [each.step(DT) for each in slices]  # queued, not waited for
            if deadlock and step == steps // 2:
                calls.append(slices[0].deadlock_once(Path(folder, "deadlocked")))
        for call in calls:
            call.result()  # a step's exception is in its own future
    return np.stack([image.result() for image in [each.vorticity() for each in slices]])


def pair_speed(pool: gpupool.Pool, distance: float, steps: int = 100) -> float:
    """How fast two particles of circulation 1 and -1 travel."""
    start = np.array([[0, distance / 2], [0, -distance / 2]], np.float32)
    pair = pool.actor(Slice, start, np.array([1, -1], np.float32))
    for _ in range(steps):
        pair.step(DT)
    return float((pair.positions().result() - start)[:, 0].mean()) / (steps * DT)


def save_picture(images: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(3 * len(images) + 1, 3.3), layout="constrained")
    panels = figure.subplots(1, len(images), sharey=True)
    for panel, image, distance in zip(panels, images, DISTANCES, strict=True):
        square = (-REACH, REACH) * 2
        drawn = panel.imshow(image, "magma", origin="lower", extent=square, vmin=0, vmax=1)
        panel.set_title(f"started {distance} radii apart")
    figure.colorbar(drawn, ax=panels, label="vorticity")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=320)
    parser.add_argument("--deadlock", action="store_true", help="freeze a worker midway")
    options = parser.parse_args()

    with gpupool.Pool(stall_timeout=3) as pool:
        speed, analytic = pair_speed(pool, distance=4), 1 / (2 * np.pi * 4)
        print(f"a vortex pair moves at {speed:.5f}; point vortices move at {analytic:.5f}")
        np.testing.assert_allclose(speed, analytic, rtol=2e-3)

        images = simulate(pool, options.steps, options.deadlock)
        if options.deadlock:
            np.testing.assert_array_equal(images, simulate(pool, options.steps))
            restarts = sum(worker.restarts for worker in pool.workers)
            print(f"workers replaced: {restarts}; the result equals an undisturbed run's")

    circulations = images.sum((1, 2)) * (2 * REACH / PIXELS) ** 2
    np.testing.assert_allclose(circulations, 2 * np.pi, rtol=0.05)
    save_picture(images, "vorticity.png")
    print("saved vorticity.png")


if __name__ == "__main__":
    main()
