"""From a plan to a program, and from a program to answers."""
