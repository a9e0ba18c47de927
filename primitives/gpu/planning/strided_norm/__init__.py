"""Plans the strided norm kernels, which run layer and RMS norm across a strided axis."""
