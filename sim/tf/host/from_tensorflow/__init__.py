"""TensorFlow's own CPU kernels, for host ops with no built-in one. These modules import it."""
