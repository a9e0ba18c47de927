"""Plans the channel norm kernel, which runs group, instance and batch norm of any size."""
