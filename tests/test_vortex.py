"""The vortex example: its physics, and its result under faults."""

import os
import runpy
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import eventually

import gpupool

pytest.importorskip("matplotlib")

EXAMPLE = Path(__file__).parent.parent / "examples" / "vortex_slices.py"
vortex = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.mark.parametrize("distance", [0.5, 4])
def test_a_vortex_pair_moves_at_its_analytic_speed(pool, distance):
    analytic = distance / (2 * np.pi * (distance**2 + vortex.CORE**2))
    assert vortex.pair_speed(pool, distance) == pytest.approx(analytic, rel=1e-4)


def test_like_vortices_orbit_at_their_analytic_rate(pool):
    start = np.array([[1, 0], [-1, 0]], np.float32)
    pair = pool.actor(vortex.Slice, start, np.ones(2, np.float32))
    for _ in range(200):
        pair.step(vortex.DT)
    angle = 200 * vortex.DT / (np.pi * (4 + vortex.CORE**2))
    expected = np.outer([1, -1], [np.cos(angle), np.sin(angle)])
    np.testing.assert_allclose(pair.positions().result(), expected, atol=1e-4)


def test_deadlocks_and_kills_change_no_bit(cpu):
    def kill_busy_workers():
        for index, hangs in (1, 0), (0, 1):  # worker 0 is the one that deadlocks
            eventually(lambda hangs=hangs: pool.stats().hangs >= hangs, 60)
            enough = pool.stats().workers[index].tasks + 20
            eventually(lambda i=index, n=enough: pool.stats().workers[i].tasks > n, 60)
            os.kill(pool.workers[index].pid, signal.SIGKILL)

    with gpupool.Pool([cpu], workers_per_device=2, stall_timeout=3, retries=3) as pool:
        undisturbed = vortex.simulate(pool, 150)
        killer = threading.Thread(target=kill_busy_workers)
        killer.start()
        disturbed = vortex.simulate(pool, 150, deadlock=True)
        killer.join()
        assert eventually(lambda: pool.stats().crashes == 2) and pool.stats().hangs
    assert undisturbed.max() > 0.9
    assert disturbed.tobytes() == undisturbed.tobytes()
