"""TensorFlow graphs as immutable values."""
