"""What the kernels of all GPU generations share."""
