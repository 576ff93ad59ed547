"""TensorFlow ops as HLO: for clusters on cores, for single ops on the host, and for shape inference."""
