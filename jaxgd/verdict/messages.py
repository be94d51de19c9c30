"""A finding in plain words. Advice is given only for a cause that was shown."""

from jaxgd.problem.least_squares import LeastSquares
from jaxgd.problem.objective import Objective
from jaxgd.program.program import CUSTOM_RULES, Op, Program, nested
from jaxgd.program.smoothness import Flaw, flawed_ops, rule_name
from jaxgd.program.source import line_of
from jaxgd.verdict.finding import Cause, Finding, Kind

CENTRE = (
    "Some parameters are too strongly correlated for the precision to tell apart. Centre x, by "
    "subtracting its mean, and scale or drop features that nearly repeat each other."
)


def about_minimum(objective: Objective, finding: Finding) -> str:
    """What is worth knowing of a minimum, as sentences that each begin with a space."""
    layout, notes = objective.layout, ""
    if objective.bounds is not None:
        sides = objective.bounds.sides(finding.x, layout)
        held = [f"{name} is at its {side} bound" for name, side in sides.items() if side != "fixed"]
        more = f", and {len(held) - 5:,} more are at a bound" if len(held) > 5 else ""
        notes += f" {', '.join(held[:5])}{more}." if held else ""
    if finding.zeros is not None and finding.zeros[0]:
        count, total = finding.zeros
        verb = "is" if count == 1 else "are"
        notes += f" {count:,} of the {total:,} penalised parameters {verb} exactly zero."
    if finding.at_kink:
        notes += " The minimum lies at a kink."
    if names := _numeric_names(objective.function.program):
        notes += f" The derivatives of {', '.join(names)} came from finite differences."
    if finding.cause == Cause.RULE:
        return f"{notes} {about_cause(objective, finding)}"
    if finding.involved and not isinstance(objective, LeastSquares):  # a fit says it its own way
        notes += (
            " The minimum is not unique: the cost is flat along a direction in "
            f"{layout.listed(finding.involved)}."
        )
    return notes


def _numeric_names(program: Program) -> dict[str, None]:
    """Those of the functions under `jaxgd.numeric`, in order."""
    names: dict[str, None] = {}
    for op in program.ops if "numeric" in program.names else ():
        if op.name == "numeric":
            names[op.params["call"].name] = None
        for body in nested(op):
            names |= _numeric_names(body)
    return names


def about_cause(objective: Objective, finding: Finding) -> str:
    """The cause and its cure, or nothing if none was shown."""
    names, is_fit = objective.layout.listed(finding.involved), isinstance(objective, LeastSquares)
    subject = "model" if is_fit else "cost"
    match finding.cause:
        case Cause.CORRELATED:
            return CENTRE
        case Cause.RUNAWAY:
            example = (
                "a simpler model fits as well"
                if is_fit
                else "classes are separable or a variance vanishes"
            )
            return (
                f"The cost levels off as {names} run{'s' * (len(finding.involved) == 1)} off, so "
                f"its lowest value that way is a limit that no point reaches, as when {example}. "
                "Add a penalty or bounds, or start elsewhere."
            )
        case Cause.NO_EFFECT:
            return (
                f"Here the {subject} barely depends on {names}, so the steps have nothing to go "
                "by. Start where every parameter has an effect."
            )
        case Cause.JUMP:
            return (
                f"The {subject} jumps in {names}, and no gradient can see across a jump. Smooth "
                "it, with a sigmoid in the place of a comparison say, or search with grid_search."
            )
        case Cause.SINGULAR if finding.kind == Kind.UNBOUNDED:
            return (
                f"The cost falls without bound towards a singularity in {names}, as when a width "
                "or a variance collapses, or a location meets a data point. Bound it away from "
                "there, or start elsewhere."
            )
        case Cause.SINGULAR:
            return (
                f"The cost falls ever more steeply in {names}, up to an edge beyond which it is "
                "not finite. Set a bound just short of that edge."
            )
        case Cause.RIDGE:
            return (
                f"The cost has a crease with infinitely steep sides in {names}, which no gradient "
                "can follow. Round it, with (u**2 + tiny) ** 0.25 for sqrt(abs(u)) say."
            )
        case Cause.RULE:
            return _about_rule(objective, finding, subject, f" in {names}" if names else "")
    return ""


def _about_rule(objective: Objective, finding: Finding, subject: str, where: str) -> str:
    program = objective.function.program
    rules = _rules(program, program.inputs[: len(objective.layout.shapes)])
    named = " or ".join(dict.fromkeys(map(_described, rules[:3]))) or "a custom rule"
    fault = f"The gradient{where} is not that of the {subject}: it rests on {named}."
    if finding.kind == Kind.MINIMUM:
        return f"{fault} The cost itself shows the minimum, but gives no errors."
    reached = "a point where that gradient vanishes" if finding.left.max() <= 1 else "this point"
    return (
        f"{fault} The steps reached {reached}, with a cost of {finding.local.cost:.6g}. Unless it "
        "is a surrogate on purpose, correct it: jaxgd.check_gradient shows how it is off."
    )


def _rules(program: Program, params: tuple[int, ...]) -> list[Op]:
    rules = []
    for at, flaw in flawed_ops(program, params).items():
        if Flaw.RULE in flaw:
            bodies = () if (op := program.ops[at]).name in CUSTOM_RULES else nested(op)
            rules += [rule for body in bodies for rule in _rules(body, body.inputs)] or [op]
    return rules


def _described(op: Op) -> str:
    if op.name not in CUSTOM_RULES:
        return f"a {op.name}{line_of(op)}"
    return f"the {op.name.removesuffix('_call')} rule of {rule_name(op)}{line_of(op)}"
