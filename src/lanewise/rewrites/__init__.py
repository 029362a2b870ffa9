"""The operator graph, and the rules that rewrite it. `docs/kernels.md` shows how to add one."""

from lanewise.rewrites.graph import Edge, Operation, apply, apply_for, reapply
from lanewise.rewrites.matcher import ANYTHING, constant, equal_to, number, op, rule, tensor
from lanewise.rewrites.order import register

__all__ = [
    "ANYTHING",
    "Edge",
    "Operation",
    "apply",
    "apply_for",
    "constant",
    "equal_to",
    "number",
    "op",
    "reapply",
    "register",
    "rule",
    "tensor",
]
