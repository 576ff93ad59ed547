"""TensorFlow's half of a TPU: its graphs, their split between host and cores, and the host that runs them."""
