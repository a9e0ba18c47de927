"""The CUDA driver interface: loads cubins and launches them on a stream."""
