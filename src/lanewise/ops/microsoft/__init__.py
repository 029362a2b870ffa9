"""The operators that onnxruntime's optimisers and quantizers write into models."""
