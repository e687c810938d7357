"""Replaces the stand-ins whose value can be read without their code: numbers, and subclasses of dict and list."""

import re
import struct

from .stand_ins import StandIn

NUMPY_TYPES = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True))


def numpy_scalar(dtype: object, data: object, otherwise: object) -> object:
    if not isinstance(dtype, StandIn) or dtype.kind != "numpy.dtype" or not isinstance(data, bytes | bytearray):
        return otherwise
    code, big_endian = dtype.arguments[0], dtype.state[1] == ">"
    if code.startswith("U"):
        return data.decode("utf-32-be" if big_endian else "utf-32-le", "surrogatepass")
    return struct.unpack("<>"[big_endian] + NUMPY_TYPES[code], data)[0] if code in NUMPY_TYPES else otherwise


def value_of(node: StandIn) -> object:
    """Or else the stand-in itself."""
    kind, arguments, state = node.kind, node.arguments, node.state
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", kind) and len(arguments) == 2:
        return numpy_scalar(arguments[0], arguments[1], node)
    # An array with no axes, as np.where gives. Protocol 5 pickles it in the second way.
    if re.fullmatch(r"numpy\._?core\.multiarray\._reconstruct", kind) and isinstance(state, tuple) and state[1] == ():
        return numpy_scalar(state[2], state[4], node)
    if re.fullmatch(r"numpy\._?core\.numeric\._frombuffer", kind) and arguments[2] == ():
        return numpy_scalar(arguments[1], arguments[0], node)
    # An optimizer that Hydra built keeps its betas in one.
    if kind == "omegaconf.listconfig.ListConfig" and isinstance(content := state.get("_content"), list):
        return [item.state.get("_val", item) for item in content]
    return node.entries or node.elements or node


def plain(root: object) -> object:
    """Changes dicts and lists in place, since they may contain themselves."""
    done: dict[int, tuple[object, object]] = {}  # holds each node too, so that no other gets its id

    def visit(node: object) -> object:
        if not isinstance(node, StandIn | dict | list | tuple):
            return node
        if id(node) not in done:
            value = value_of(node) if isinstance(node, StandIn) else node
            done[id(node)] = node, value
            if isinstance(value, dict):
                pairs = [(visit(key) if is_numpy(key) else key, visit(child)) for key, child in list(value.items())]
                value.clear()
                value.update(pairs)
            elif isinstance(value, list):
                value[:] = map(visit, value)
            elif isinstance(value, tuple):
                done[id(node)] = node, tuple(map(visit, value))
        return done[id(node)][1]

    return visit(root)


def is_numpy(key: object) -> bool:
    return isinstance(key, StandIn) and key.kind.startswith("numpy.")
