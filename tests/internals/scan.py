"""Finding, in a package's source, where it leans on other libraries' internals."""

import ast
from collections import defaultdict
from pathlib import Path

_OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}  # public, despite their looks
_AFFIX_METHODS = ("startswith", "endswith", "removeprefix", "removesuffix")
_TORCH_BASES = {"Tensor", "TorchFunctionMode", "TorchDispatchMode"}


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("__") and name != "_"


class Source:
    def __init__(self, folder):
        self.texts = {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*.py")}
        self._nodes = {file: list(ast.walk(ast.parse(text))) for file, text in self.texts.items()}
        self._defined = {file: set(_defined(nodes)) for file, nodes in self._nodes.items()}
        self._defined_anywhere = set().union(*self._defined.values())

    def private_names(self):
        """Each private name that the package uses and does not define, with the files that use it."""
        found = defaultdict(set)
        for file, nodes in self._nodes.items():
            for name in (*self._used(file), *_imported(nodes), *_overridden(nodes)):
                if is_private(name) and name not in _OF_NAMED_TUPLES:
                    found[name].add(file)
        return dict(found)

    def patched_names(self):
        """The attributes that `temporarily` or `mock.patch.object` replace, but for our own."""
        calls = [node for nodes in self._nodes.values() for node in nodes if isinstance(node, ast.Call)]
        names = [call.args[1] for call in calls if ast.unparse(call.func) in ("temporarily", "mock.patch.object")]
        return {name.value for name in names if isinstance(name, ast.Constant)} - self._defined_anywhere

    def tensor_subclasses_and_modes(self):
        classes = [node for nodes in self._nodes.values() for node in nodes if isinstance(node, ast.ClassDef)]
        bases = {kind.name: {ast.unparse(base).rpartition(".")[2] for base in kind.bases} for kind in classes}
        found = set()
        while more := {name for name in bases.keys() - found if bases[name] & (_TORCH_BASES | found)}:
            found |= more
        return found

    def _used(self, file):
        nodes = self._nodes[file]
        fragments = {part for node in nodes if _has_fragments(node) for part in ast.walk(node)}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                known = {"self": self._defined_anywhere, "super()": ()}.get(
                    ast.unparse(node.value), self._defined[file]
                )
                yield from {node.attr}.difference(known)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in fragments:
                parts = node.value.split(".")  # as for `getattr` or `import_module`
                yield from set(parts) - self._defined[file] if all(map(str.isidentifier, parts)) else ()


def _has_fragments(node):
    """Its strings are parts of names."""
    is_affix = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _AFFIX_METHODS
    return is_affix or isinstance(node, ast.JoinedStr)


def _is_trainer_override(node):
    return any(ast.unparse(decorator) in ("override", "always_override") for decorator in node.decorator_list)


def _defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not _is_trainer_override(node):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from _members(node)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def _members(kind):
    for node in kind.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from map(ast.unparse, getattr(node, "targets", None) or [node.target])


def _imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from (part for path in paths if not path.startswith("hf_parallel") for part in path.split("."))


def _overridden(nodes):
    """A private method that its own file never calls is there for a base class to call."""
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and _is_trainer_override(node):
            yield node.name
        elif isinstance(node, ast.ClassDef) and any("." in ast.unparse(base) for base in node.bases):
            yield from set(_members(node)) - used
