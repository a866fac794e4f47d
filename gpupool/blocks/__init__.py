"""One array, cut into blocks along an axis: the source and sink of `map_blocks`."""
