"""gpupool against what users would pick instead. Run `python -m benchmarks --help`."""
