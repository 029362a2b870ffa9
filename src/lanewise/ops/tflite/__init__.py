"""TFLite's builtin operators. Integer results are TFLite Micro's, bit for bit."""
