"""The GPU kernel of group, instance and batch norm for problems that fit in registers."""
