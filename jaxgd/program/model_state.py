"""Refuses state that a model changes as it runs, such as batch statistics."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxgd.errors import CostError
from jaxgd.program.program import Traced, trace
from jaxgd.results import modules, trees

INSTEAD = "Use a layer without state, such as LayerNorm, or hold the state fixed with"


def _modules_in(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, modules.is_module) if modules.may_be_held() else []
    return list(filter(modules.is_module, leaves))


def _refusal(name: str, advice: str) -> CostError:
    return CostError(
        f"The model changes {name.lstrip('.')} as it runs, and that state would not be carried "
        f"from step to step. {advice}."
    )


def refuse_changing_state(cost: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    held = _modules_in(arguments)
    for module in held:
        _refuse_stateful_layers(module)
    before = list(map(_variables, held))
    if not jax.tree.leaves(before):
        return
    _, leaves, treedef = trees.flatten(arguments)

    def after(states: list[Any]) -> list[Any]:
        fresh = treedef.unflatten(leaves)
        for module, state in zip(_modules_in(fresh), states):
            if state is not None:
                sys.modules["flax.nnx"].update(module, state)
        cost(*fresh)
        return list(map(_variables, _modules_in(fresh)))

    # Traced, since nnx.jit and its kin write each variable back, whether or not it has changed.
    program, _, shapes = trace(after, before)
    names = [name for state in shapes for name in modules.named_leaves(state)]
    given = program.inputs[: len(jax.tree.leaves(before))]
    changed = [name for name, slot in zip(names, program.outputs) if slot not in given]
    for name in changed:
        stream, _, last = name.rpartition(".")
        if last not in ("count", "key") or f"{stream}.key" not in names:
            raise _refusal(name, f"{INSTEAD} model.eval()")
        if f"{stream}.key" not in changed:  # else the cost has seeded it afresh
            raise _refusal(
                f"the random stream {stream.lstrip('.')}",
                "Pass key= to minimize, and call the layer with rngs=nnx.Rngs(key)",
            )


def _variables(module: Any) -> Any:
    """Those that are not parameters, of a module that can change them in place."""
    return modules.split(module).rest if modules.is_nnx(module) else None


def _refuse_stateful_layers(module: Any) -> None:
    """Equinox's layers hand their new state back, unless they are in inference mode."""

    def is_index(node: Any) -> bool:
        return modules.is_a(node, "equinox.nn", "StateIndex")

    def is_stateful(node: Any) -> bool:
        return modules.is_a(node, "equinox", "Module") and any(map(is_index, vars(node).values()))

    for path, node in jax.tree.leaves_with_path(module, is_stateful):
        if is_stateful(node) and not getattr(node, "inference", False):
            name = jax.tree_util.keystr(path).lstrip(".") or type(node).__name__
            raise _refusal(f"the state of {name}", f"{INSTEAD} eqx.nn.inference_mode(model)")


def refuse_unread_statistics(given: dict[str, Any], cost: Traced) -> None:
    """Linen's layers hand theirs back too. In training mode, the old ones do not reach the cost.

    `given` are the cost's arguments by name.
    """
    leaves = modules.named_leaves(given).items()
    kept = {n: a for n, a in leaves if f".{modules.LINEN_STATE}." in n and isinstance(a, jax.Array)}
    slots = {slot for op in cost.program.ops for slot in op.inputs}
    read = {id(a) for slot, a in zip(cost.program.inputs[::-1], cost.data[::-1]) if slot in slots}
    if kept and read.isdisjoint(map(id, kept.values())):
        name = next(iter(kept))
        name = name[name.index(modules.LINEN_STATE) :]
        raise _refusal(name, f"{INSTEAD} use_running_average=True")
