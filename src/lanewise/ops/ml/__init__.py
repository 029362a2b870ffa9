"""`ai.onnx.ml`. Attributes are spelled as `formats.onnx.ml` leaves them."""
