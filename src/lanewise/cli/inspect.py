"""`lanewise inspect`."""

import math
from collections import Counter
from dataclasses import asdict, replace
from enum import StrEnum
from typing import Annotated, Any

from rich.filesize import decimal
from typer import BadParameter, Option

from lanewise.cli import arguments, inputs, output
from lanewise.compiler.rewrite import listing
from lanewise.errors import LanewiseError, UnsupportedError
from lanewise.formats import files
from lanewise.jit import llvm
from lanewise.model.graph import Graph, Model, Node
from lanewise.ops import registry
from lanewise.profiling.recorder import Event, recording
from lanewise.runtime.settings import Settings
from lanewise.session.feeds import shape_text
from lanewise.session.loaded import LoadedModel
from lanewise.session.values import NodeArg


class Pass(StrEnum):
    READ = "read"
    REWRITE = "rewrite"
    LOWER = "lower"
    FUSE = "fuse"


def _steps(model: Model, feeds: Any, *, optimise: bool = True) -> list[Event]:
    """The steps that one run takes."""
    # Without its key it is planned afresh: a stored plan lacks the text of its kernels.
    loaded = LoadedModel(replace(model, key=""), Settings(optimise=optimise))
    loaded.run(None, feeds)  # constants are folded in the first
    with recording(loaded.settings) as events:
        loaded.run(None, feeds)
    return list({(event.program, event.step): event for event in events}.values())


def _unsupported(model: Model) -> list[str]:
    reasons = Counter[str]()
    for node in model.graph.all_nodes():
        attributes = node.attributes.items()
        # Without its subgraphs' nodes, which have their own turn.
        bare = {k: Graph((), (), ()) if isinstance(v, Graph) else v for k, v in attributes}
        alone = Node(node.operator, node.inputs, node.outputs, bare, node.label)
        try:
            registry.check(Graph((), (), (alone,)))
        except LanewiseError as error:
            reasons[str(error)] += 1
    return [reason if n == 1 else f"{reason} ({n} nodes)" for reason, n in reasons.items()]


def _overview(model: Model, items: list[str] | None, dimensions: list[str] | None) -> Any:
    constants = model.constants.values()
    report: dict[str, Any] = {
        "format": model.metadata.get("format", "onnx"),
        "inputs": [asdict(NodeArg.of(port)) for port in model.graph.inputs],
        "outputs": [asdict(NodeArg.of(port)) for port in model.graph.outputs],
        "operators": dict(Counter(n.operator for n in model.graph.all_nodes()).most_common()),
        "parameters": sum(math.prod(c.shape) for c in constants),
        "parameter_bytes": sum(math.ceil(math.prod(c.shape) * c.dtype.bits / 8) for c in constants),
        "unsupported": _unsupported(model),
        "plan": None,
    }
    if report["unsupported"]:
        return report
    try:
        feeds = inputs.complete(model, items, dimensions)
        steps = _steps(model, feeds)
    except UnsupportedError as error:
        return report | {"unsupported": [str(error)]}
    except LanewiseError as error:
        if items or dimensions:
            raise
        return report | {"no_plan_because": str(error)}
    plan = {
        "inputs": output.shapes_of(feeds),
        "arena_bytes": max((step.arena_bytes for step in steps), default=0),
        "steps": len(steps),
        "kernels": len({step.kernel for step in steps}),
        "blocks": len({step.program for step in steps}),
    }
    return report | {"plan": plan}


def _show_overview(report: dict[str, Any]) -> None:
    ports = (
        [side.capitalize()[:-1], port["name"], port["type"], shape_text(port["shape"])]
        for side in ("inputs", "outputs")
        for port in report[side]
    )
    output.show_table(["", "Name", "Type", "Shape"], ports)
    output.show()
    output.show_table(["Operator", ">Nodes"], report["operators"].items())
    output.show()
    output.show(f"Parameters: {report['parameters']:,} ({decimal(report['parameter_bytes'])})")
    if plan := report["plan"]:
        output.show(f"For {output.shapes_text(plan['inputs'])}:")
        output.show(
            f"  arena: {decimal(plan['arena_bytes'])}; steps: {plan['steps']}; "
            f"kernels: {plan['kernels']}; blocks: {plan['blocks']}"
        )
    if reason := report.get("no_plan_because"):
        output.show(f"The arena's size needs inputs or --dim; on generated ones: {reason}")
    for reason in report["unsupported"]:
        output.show(f"Cannot run: {reason}")


def inspect(
    model: arguments.ModelFile,
    items: arguments.Inputs = None,
    dimensions: arguments.Dimensions = None,
    after: Annotated[
        Pass | None,
        Option(
            help="List the nodes as read, the operator graph after each rewrite that changes it, "
            "the steps as lowered, or the steps once fused."
        ),
    ] = None,
    assembly: Annotated[
        int | None,
        Option(min=0, metavar="STEP", help="Print the kernel of a step of --after fuse."),
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Show a model's inputs, operators, sizes and what is unsupported.

    The arena's size and the steps are those of one run. Inputs that are not given are generated.
    """
    try:
        with output.working("Reading"):
            read = files.load(model)
    except UnsupportedError as error:  # what the reader refuses leaves no graph to describe
        if as_json:
            output.show_json({"unsupported": [str(error)]})
        else:
            output.show(f"Cannot run: {error}")
        return
    with output.working("Inspecting"):
        if after is None and assembly is None:
            report = _overview(read, items, dimensions)
        elif after is Pass.READ and assembly is None:
            nodes = read.graph.all_nodes()
            rows = [{"node": n.label, "inputs": n.inputs, "outputs": n.outputs} for n in nodes]
            report = {"graph": rows}
        elif after is Pass.REWRITE and assembly is None:
            with listing() as listings:
                _steps(read, inputs.complete(read, items, dimensions))
            graphs = [(found.after, [line._asdict() for line in found.lines]) for found in listings]
            report = {"rewrites": [{"after": rule, "graph": rows} for rule, rows in graphs]}
        else:
            feeds = inputs.complete(read, items, dimensions)
            steps = _steps(read, feeds, optimise=after is not Pass.LOWER)
            if assembly is None:
                report = {"graph": [_step_row(*step) for step in enumerate(steps)]}
            elif assembly < len(steps):
                kernel = steps[assembly].kernel
                texts = (part.text for part in (kernel, *kernel.parts))
                code = (llvm.assembly(text, kernel.target.machine) for text in texts)
                report = {"assembly": "".join(code)}
            else:
                raise BadParameter(f"--assembly is {assembly}, but there are {len(steps)} steps")
    if as_json:
        output.show_json(report)
    elif "assembly" in report:
        print(report["assembly"])
    elif "graph" in report:
        _show_rows(report["graph"])
    elif "rewrites" in report:
        for found in report["rewrites"]:
            output.show(f"After {found['after']}:")
            _show_rows(found["graph"])
            output.show()
    else:
        _show_overview(report)


def _show_rows(rows: list[dict[str, Any]]) -> None:
    headings = [key.capitalize() for row in rows[:1] for key in row]
    output.show_table(headings, ([_cell(value) for value in row.values()] for row in rows))


def _step_row(number: int, step: Event) -> dict[str, Any]:
    figures = {"flops": step.flops, "bytes": step.bytes_moved}
    return {"step": number, "node": step.label, "kernel": step.kernel_name, **figures}


def _cell(value: object) -> object:
    return ", ".join(value) if isinstance(value, tuple) else value
