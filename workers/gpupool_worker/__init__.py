"""The process beside a device, and the only code that imports pyopencl."""
