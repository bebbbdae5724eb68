"""Telling from its source whether a function acts on a variable, or only keeps a log in it."""

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import CodeType

_ADDING = {"append", "appendleft", "extend", "add", "update", "setdefault", "clear"}
_PRINTING = {"print", "debug", "info", "warning", "warn", "error", "add_scalar"}


@cache
def may_act_on(names: frozenset[str], hook: CodeType | None, helpers: tuple[CodeType, ...]) -> bool:
    """Whether `hook` or its `helpers` read a variable of one of these `names`, and may return or change a tensor."""
    codes = dict.fromkeys(filter(None, (hook, *helpers)))
    rest = {code: _without_logging(code, names) for code in codes}
    if None in rest.values():  # Without the source, anything may be.
        return True
    nodes = [node for each in rest.values() for node in each or ()]
    returns = hook is not None and (hook.co_name == "<lambda>" or any(map(_returns_a_value, rest[hook] or ())))
    return any(_name_of(node) in names for node in nodes) and (returns or any(map(_is_in_place, nodes)))


def _without_logging(code: CodeType, names: frozenset[str]) -> tuple[ast.AST, ...] | None:
    def below(node: ast.AST) -> Iterator[ast.AST]:
        if not _only_logs(node, names):
            yield node
            for child in ast.iter_child_nodes(node):
                yield from below(child)

    bodies = [[ast.Expr(each.body)] if isinstance(each, ast.Lambda) else each.body for each in _definitions_of(code)]
    return tuple(node for body in bodies for statement in body for node in below(statement)) if bodies else None


def _definitions_of(code: CodeType) -> Iterator[ast.Lambda | ast.FunctionDef]:
    """Two lambdas on one line cannot be told apart, so both count."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.Lambda | ast.FunctionDef) and getattr(node, "name", "<lambda>") == code.co_name:
            decorators = getattr(node, "decorator_list", ())
            yield from [node] * (code.co_firstlineno == min(each.lineno for each in (node, *decorators)))


def _only_logs(node: ast.AST, names: frozenset[str]) -> bool:
    match node:
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
            return _leads_to(target, names)
        case ast.Expr(value=ast.Call(func=ast.Name("setattr"), args=[_, name, _])):
            return _name_of(name) in names
        case ast.Expr(value=ast.Call(func=called)):
            return _name_of(called) in _PRINTING or (_name_of(called) in _ADDING and _leads_to(called, names))
        case ast.If(body=body, orelse=others):
            return all(_only_logs(each, names) for each in (*body, *others))
    return isinstance(node, ast.Nonlocal | ast.Global | ast.Pass)


def _leads_to(node: ast.AST, names: frozenset[str]) -> bool:
    """As `self.peaks[name].append` does to `peaks`."""
    inner = node.func if isinstance(node, ast.Call) else getattr(node, "value", None)
    return _name_of(node) in names or (isinstance(inner, ast.AST) and _leads_to(inner, names))


def _name_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
    return None


def _returns_a_value(node: ast.AST) -> bool:
    return isinstance(node, ast.Return) and not isinstance(node.value, ast.Constant | None)


def _is_in_place(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return isinstance(node, ast.Subscript) or node.attr == "data"
    called = _name_of(node.func) or "" if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.AugAssign) or called == "register_hook" or called.endswith("_")
