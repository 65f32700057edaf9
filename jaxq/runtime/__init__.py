"""Devices and hosts: options, meshes, memory, placing weights, and the kernels' self-check."""
