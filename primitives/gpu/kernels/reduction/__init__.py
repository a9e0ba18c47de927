"""The GPU reduction library: warp, block, cluster, segmented and grid-wide reductions."""
