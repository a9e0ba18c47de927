"""The `torch.library` custom operators, and their lowering in Inductor."""
