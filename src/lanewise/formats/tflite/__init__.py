"""Reads TFLite and Circle files."""
