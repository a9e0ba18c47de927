"""Runs the matcher on the graphs of `torch.compile`."""
