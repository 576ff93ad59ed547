"""Summary protos, and the event files that TensorBoard reads."""
