"""The GPU kernels of layer norm and RMS norm."""
