"""Remove speckle from a stack of photographs, find their edges, and check both against SciPy.

Usage: python examples/filter_photos.py [picture to write]

The photographs come with scikit-image; the docstrings in `skimage.data` credit each one.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data

import gpupool

PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry"]
SHOWN = 4

SOURCE = """
// One work-item for each pixel: the grid is (width, height), and an image is (height, width, 3).
int sample(global const uchar *image, int dx, int dy, int channel) {
    int width = get_global_size(0), height = get_global_size(1);
    int x = clamp((int)get_global_id(0) + dx, 0, width - 1);
    int y = clamp((int)get_global_id(1) + dy, 0, height - 1);
    return image[3 * (y * width + x) + channel];
}

size_t pixel(void) {
    return get_global_id(1) * get_global_size(0) + get_global_id(0);
}

kernel void median(global const uchar *image, global uchar *clean) {
    for (int channel = 0; channel < 3; channel++) {
        int sorted[9];
        for (int n = 0; n < 9; n++) {
            int value = sample(image, n % 3 - 1, n / 3 - 1, channel);
            for (int k = 0; k < n; k++) {
                int smaller = min(sorted[k], value);
                value = max(sorted[k], value);
                sorted[k] = smaller;
            }
            sorted[n] = value;
        }
        clean[3 * pixel() + channel] = sorted[4];
    }
}

kernel void sobel(global const uchar *image, global float *edges) {
    int across = 0, down = 0;
    for (int channel = 0; channel < 3; channel++)
        for (int k = -1; k <= 1; k++) {
            int weight = k ? 1 : 2;
            across += weight * (sample(image, 1, k, channel) - sample(image, -1, k, channel));
            down += weight * (sample(image, k, 1, channel) - sample(image, k, -1, channel));
        }
    edges[pixel()] = hypot((float)across, (float)down);
}
"""


def pixels(image):
    height, width, _ = image.shape
    return width, height


median = gpupool.Kernel(SOURCE, "median", grid=pixels)
sobel = gpupool.Kernel(SOURCE, "sobel", grid=pixels, shape=lambda image: image.shape[:2])


def speckled(photo, rng):
    """The photo with one pixel in ten stuck at black or white."""
    chance = rng.random((*photo.shape[:2], 1))
    return np.select([chance < 0.05, chance > 0.95], [np.uint8(0), np.uint8(255)], photo)


def check(noisy, clean, edges):
    np.testing.assert_array_equal(clean, ndimage.median_filter(noisy, (3, 3, 1), mode="nearest"))
    grey = clean.sum(axis=2, dtype=float)
    gradients = [ndimage.sobel(grey, axis, mode="nearest") for axis in (0, 1)]
    np.testing.assert_allclose(edges, np.hypot(*gradients), rtol=1e-5)


def save_picture(path, stages):
    widths = [image.shape[1] / image.shape[0] for image in stages["before"][:SHOWN]]
    figure = Figure(figsize=(2.6 * sum(widths) + 0.5, 2.6 * len(stages)), layout="compressed")
    grid = figure.subplots(len(stages), SHOWN, width_ratios=widths)
    for row, (label, images) in zip(grid, stages.items(), strict=True):
        row[0].set_ylabel(label, fontsize=14)
        for axes, image in zip(row, images[:SHOWN], strict=True):
            axes.imshow(image, cmap="gray_r", vmax=np.percentile(image, 99))
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main(path="filtered_photos.png"):
    rng = np.random.default_rng(0)
    noisy = [speckled(getattr(data, name)(), rng) for name in PHOTOS]

    with gpupool.Pool() as pool:
        print("Running on", ", ".join(worker.device.name for worker in pool.workers))
        clean = pool.map(median, noisy, progress="median")
        with pool.batch(progress="edges") as batch:
            for image in clean:
                batch.submit(sobel, image)

    for stages in zip(noisy, clean, batch.results, strict=True):
        check(*stages)
    save_picture(path, {"before": noisy, "after": clean, "edges": batch.results})
    print(f"{len(noisy)} photographs match SciPy. Wrote {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
