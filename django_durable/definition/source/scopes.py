"""Finds a function's syntax tree, and what the names in it refer to, without running any user code."""

import ast
import builtins
import functools
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# What an expression resolves to if its value cannot be determined.
UNKNOWN: Any = object()
# What the workflow's `ctx` resolves to.
CTX: Any = object()


class SomeInstance(NamedTuple):
    """A placeholder for an instance of the class `kind` that the scanned code would create."""

    kind: Any
    was_given_ctx: bool


class NotImported(NamedTuple):
    """A placeholder for the result of an import inside a function, when the module has not been imported yet."""

    path: str


def node_of(function: FunctionType) -> FunctionNode | None:
    """Return the function's syntax tree, or None if its source cannot be found."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    positional = list(code.co_varnames[: code.co_argcount])
    candidates = _functions_in(source).get((code.co_name, code.co_firstlineno), [])
    matches = [node for node in candidates if positional_names(node) == positional]
    return matches[0] if len(matches) == 1 else None


@functools.lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """Index the source's functions by name and first line. A decorated function starts at its first decorator."""
    found: dict[tuple[str, int], list[FunctionNode]] = defaultdict(list)
    with suppress(SyntaxError):
        for node in ast.walk(_parse(source)):
            if isinstance(node, ast.Lambda):
                found["<lambda>", node.lineno].append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found[node.name, min(each.lineno for each in (node, *node.decorator_list))].append(node)
    return found


def _parse(source: str) -> ast.Module:
    """Parse the source, retrying on SystemError.

    CPython 3.11 raises SystemError if another thread parses at the same time (CPython issue 106905).
    """
    for _attempt in range(10):
        with suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)


def positional_names(node: FunctionNode) -> list[str]:
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)]


def body_of(node: FunctionNode) -> list[ast.AST]:
    return [node.body] if isinstance(node, ast.Lambda) else list(node.body)


def own_nodes(node: FunctionNode) -> Iterator[ast.AST]:
    """Yield what the function's body contains, without the insides of the functions and classes that it defines."""
    pending = body_of(node)
    while pending:
        child = pending.pop()
        yield child
        if not isinstance(child, FunctionNode | ast.ClassDef):
            pending += ast.iter_child_nodes(child)


class Scope:
    """The local names of one function. `function` is the outermost function, whose closure and globals are known."""

    def __init__(self, node: FunctionNode, function: FunctionType, outer: "Scope | None", given: dict[str, Any]):
        """`given` has the values of the parameters that are known."""
        self.function = function
        self._outer = outer
        # Each name maps to a value, an assigned expression or a nested function. A name that is bound more than once,
        # or to something that cannot be determined, maps to UNKNOWN.
        self._names: dict[str, Any] = {}
        for name, meaning in self._bindings(node):
            self._names[name] = UNKNOWN if name in self._names else meaning
        self._names.update(given)

    def _bindings(self, node: FunctionNode) -> Iterator[tuple[str, Any]]:
        """Yield a name and its meaning for each parameter, assignment, definition and import in the function."""
        yield from ((each.arg, UNKNOWN) for each in ast.walk(node.args) if isinstance(each, ast.arg))
        nodes = list(own_nodes(node))
        assigned = {target: each.value for each in nodes if isinstance(each, ast.Assign) for target in each.targets}
        for each in nodes:
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                yield each.id, assigned.get(each, UNKNOWN)
            elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
                yield each.name, each
            elif isinstance(each, ast.ClassDef):
                yield each.name, UNKNOWN
            elif isinstance(each, ast.Import | ast.ImportFrom):
                yield from (self._imported(each, alias) for alias in each.names)

    def _imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> tuple[str, Any]:
        """Return the local name that an import binds and what it refers to, without importing anything."""
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return alias.asname or name, _module(name)
        module = UNKNOWN
        with suppress(ImportError):
            relative = "." * statement.level + (statement.module or "")
            module = _module(resolve_name(relative, self.function.__globals__.get("__package__")))
        return alias.asname or alias.name, _attribute(module, alias.name)

    def resolve(self, node: ast.AST, depth: int = 0) -> tuple[Any, "Scope"]:
        """Return what an expression stands for, with the scope that defines it.

        The first item is an object, UNKNOWN, or a syntax tree, such as that of a nested function.
        """
        if depth > 20:
            return UNKNOWN, self
        if isinstance(node, ast.Attribute):
            owner, scope = self.resolve(node.value, depth + 1)
            if isinstance(owner, ast.Call):
                # An attribute of a new instance, as in `Billing().charge`.
                given = [*owner.args, *(each.value for each in owner.keywords)]
                was_given_ctx = any(scope.resolve(each, depth + 1)[0] is CTX for each in given)
                kind = scope.resolve(owner.func, depth + 1)[0]
                return _method_of(SomeInstance(kind, was_given_ctx), node.attr), self
            if isinstance(owner, ast.AST):
                return UNKNOWN, self
            return _attribute(owner, node.attr), self
        if not isinstance(node, ast.Name):
            return node, self
        if node.id in self._names:
            meaning = self._names[node.id]
            return self.resolve(meaning, depth + 1) if isinstance(meaning, ast.AST) else (meaning, self)
        return self._outer.resolve(node, depth + 1) if self._outer else (self._closure_or_global(node.id), self)

    def _closure_or_global(self, name: str) -> Any:
        """Look up a name in the function's closure, then in its globals, then in the builtins."""
        function = self.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name not in cells:
            return function.__globals__.get(name, getattr(builtins, name, UNKNOWN))
        try:
            return cells[name].cell_contents
        except ValueError:
            return UNKNOWN


def _module(name: str) -> Any:
    return sys.modules.get(name) or NotImported(name)


def _attribute(owner: Any, name: str) -> Any:
    """Return what `owner.name` refers to, without running properties or `__getattr__`."""
    if owner is UNKNOWN:
        return UNKNOWN
    if type(owner) is SomeInstance:
        return _method_of(owner, name)
    if type(owner) is NotImported:
        return NotImported(f"{owner.path}.{name}")
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if issubclass(type(owner), ModuleType):
        return NotImported(f"{owner.__name__}.{name}") if found is UNKNOWN else found
    is_class = issubclass(type(owner), type)
    if type(found) is FunctionType and not is_class and found is inspect.getattr_static(type(owner), name, None):
        return MethodType(found, owner)
    # Binding these descriptors runs no user code.
    if type(found).__name__ in ("staticmethod", "classmethod", "classmethod_descriptor"):
        return found.__get__(None, owner if is_class else type(owner))
    return found


def _method_of(instance: SomeInstance, name: str) -> Any:
    """Return an attribute of the placeholder's class, bound to the placeholder if it is a plain method."""
    kind = instance.kind
    if not issubclass(type(kind), type):
        return UNKNOWN
    found = inspect.getattr_static(kind, name, None)
    return MethodType(found, instance) if type(found) is FunctionType else _attribute(kind, name)
