"""The GPU kernel of group, instance and batch norm that stages data in shared memory."""
