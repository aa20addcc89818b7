"""The corpus that ships with the tool: `valid/` holds calls that TensorFlow accepts, from which the search starts."""
