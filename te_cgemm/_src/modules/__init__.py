"""What the Linen and NNX layers share. A layer's options are its own attributes, under Transformer Engine's names."""
