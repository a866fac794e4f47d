"""Price European options with the Black-Scholes formula, in NumPy and on the pool.

Usage: python examples/option_pricing.py [number of options]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

import gpupool

Array: TypeAlias = NDArray[np.floating[Any]]


@gpupool.fuse
def black_scholes(
    spot: Array, strike: Array, years: Array, rate: float, volatility: float
) -> tuple[Array, Array]:
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * ndtr(d1) - discounted * ndtr(d1 - spread)
    return call, call - spot + discounted


def timed(label: str, compute: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = compute()
    print(f"{label:<22}{(time.perf_counter() - start) * 1e3:8.1f} ms")
    return result


def main(count: int = 10_000_000) -> None:
    rng = np.random.default_rng(0)
    spot, strike = rng.uniform(50, 150, (2, count)).astype(np.float32)
    years = rng.uniform(0.1, 5, count).astype(np.float32)
    price = partial(black_scholes, rate=0.03, volatility=0.25)

    with gpupool.Pool() as pool:
        print(f"{count:,} options on {', '.join(worker.device.name for worker in pool.workers)}")
        expected = timed("NumPy", lambda: price(spot, strike, years))
        for label in "gpupool, first call", "gpupool, compiled":
            prices = timed(label, lambda: pool.map_blocks(price, spot, strike, years))

    np.testing.assert_allclose(prices, expected, atol=1e-3)
    print(f"largest difference in price: {np.abs(np.subtract(prices, expected)).max():.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
