"""Plans the layer norm kernels, which run layer norm and RMS norm."""
