"""The fuzzers. `python -m fuzzing --help`, with `tests` on PYTHONPATH, tells how to run them."""
