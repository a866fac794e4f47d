"""Which devices exist, found without loading a driver in the caller, and which to use."""
