"""Pallas kernels, in a folder for each GPU generation. They know nothing of layers or meshes."""
