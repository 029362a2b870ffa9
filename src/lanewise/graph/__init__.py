"""Models as graphs, and the planner that turns operators into a list of kernel launches."""
