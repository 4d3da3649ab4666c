"""A model as an ONNX graph, which is served with no Python. This needs the `onnx` extra."""
