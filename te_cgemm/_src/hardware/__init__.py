"""The table of GPUs, the figures of the cost model, and finding the devices at hand."""
