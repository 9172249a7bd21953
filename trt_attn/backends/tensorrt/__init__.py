"""Building, loading and running TensorRT engines."""
