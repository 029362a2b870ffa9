"""The operators of the ONNX standard, a folder for each family."""
