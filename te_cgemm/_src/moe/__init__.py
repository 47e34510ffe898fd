"""The mixture of experts: routing, and the exchange of tokens beside the experts' GEMMs."""
