"""TFLite Micro's integer arithmetic, bit for bit."""
