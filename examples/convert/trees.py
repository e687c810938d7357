"""Walks the nested dicts and lists that a training script saved. A key such as "app/model" names a place in them."""

from collections.abc import Collection, Iterable, Iterator

from .stand_ins import StandIn


def is_optimizer(node: dict) -> bool:
    return any(str(key).partition(".")[0] == "param_groups" for key in node)


def children(node: object, key: str) -> Iterator[tuple[str, object]]:
    if isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield f"{key}/{name}" if key else str(name), child


def dicts_in(node: object, key: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, dict]]:
    """It does not look inside an optimizer's state."""
    if id(node) in outer:
        return
    if isinstance(node, dict):
        yield key, node
    if not (isinstance(node, dict) and is_optimizer(node)):
        for place, child in children(node, key):
            if isinstance(child, dict | list | tuple):
                yield from dicts_in(child, place, (*outer, id(node)))


def describe(key: str, value: object) -> str:
    return f"{key} {value!r}" if isinstance(value, StandIn) else key


def left_out(tree: object, used: Iterable[str]) -> list[str]:
    """The outermost places that hold nothing of what was used."""
    taken = set(used)
    leading = {key[:at] for key in taken for at, letter in enumerate(key) if letter == "/"}
    return [] if "" in taken else list(unused(tree, "", taken, leading))


def unused(node: object, key: str, taken: Collection[str], leading: Collection[str]) -> Iterator[str]:
    for place, child in children(node, key):
        if place in leading and place not in taken:
            yield from unused(child, place, taken, leading)
        elif place not in taken and child is not None:
            yield describe(place, child)
