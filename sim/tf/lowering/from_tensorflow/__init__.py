"""TensorFlow's own lowering and shape functions, for ops with no built-in rule. These modules import it."""
