"""Scans a workflow's function, and the helpers that it passes `ctx` to, for calls that a replay could not repeat.

Only code that is certain to be workflow code is reported. A nested function or a lambda counts if workflow code calls
it, if it is a branch, or if it makes a durable call itself. Any other nested function may be a step.
"""

import ast
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from django_durable.definition.source import scopes, unsafe_calls
from django_durable.definition.source.scopes import CTX, UNKNOWN, FunctionNode, NotImported, Scope, SomeInstance
from django_durable.errors import PACKAGE, short_path

# These call their function arguments as part of the calling code, so those arguments are workflow code too.
_HIGHER_ORDER_FUNCTIONS = (sorted, min, max, map, filter, functools.reduce)


class Finding(NamedTuple):
    """An unsafe call in workflow code: where it is, and what is wrong with it."""

    file: str
    line: int
    problem: str

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line} {self.problem}"


class Scan:
    """Scans a workflow when it is constructed. The results are in `findings` and `functions`."""

    def __init__(self, workflow: Callable[..., Any]) -> None:
        self.findings: list[Finding] = []
        # The workflow's function, and then its helpers.
        self.functions: list[FunctionType] = []
        self._visited: set[tuple[Any, ...]] = set()
        self._follow(workflow, [CTX], {})
        # Also scan the undecorated function, in case a decorator passes `ctx` on in a way that cannot be followed.
        self._follow(inspect.unwrap(workflow), [CTX], {})
        self.findings = list(dict.fromkeys(self.findings))

    def _follow(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Scan the function behind a callable. Each argument is CTX, UNKNOWN, or a value that is known."""
        kind = type(callee)
        if kind is functools.partial:
            self._follow(callee.func, [*[UNKNOWN] * len(callee.args), *args], kwargs)
        elif kind is MethodType:
            self._follow(callee.__func__, [callee.__self__, *args], kwargs)
        elif kind is NotImported:
            # Import the module, as the workflow would. Otherwise the findings would depend on what has run before.
            with suppress(Exception):
                self._follow(pkgutil.resolve_name(callee.path), args, kwargs)
        elif issubclass(kind, type):
            self._follow(inspect.getattr_static(callee, "__init__"), [SomeInstance(callee, True), *args], kwargs)
        elif kind is FunctionType and _has_name_for_ctx(callee, args, kwargs):
            # Scan a decorator's wrapper itself, since it decides whether the wrapped function is a helper or a step.
            self._scan_function(callee, args, kwargs)
        elif (wrapped := inspect.getattr_static(callee, "__wrapped__", None)) is not None:
            self._follow(wrapped, args, kwargs)
        elif kind is FunctionType:
            self._scan_function(callee, args, kwargs)
        else:
            call = inspect.getattr_static(kind, "__call__", None)
            if type(call) is FunctionType:
                self._follow(call, [callee, *args], kwargs)

    def _scan_function(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Record the function as workflow code and scan its source, unless it belongs to this package."""
        if function.__code__.co_filename.startswith(PACKAGE):
            return
        if function not in self.functions:
            self.functions.append(function)
        node = scopes.node_of(function)
        if node:
            self._scan_body(node, function, None, args, kwargs)

    def _scan_body(
        self,
        node: FunctionNode,
        function: FunctionType,
        outer: Scope | None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] = {},
    ) -> None:
        """Scan a function's body, once for each combination of parameters that receive `ctx`."""
        given = {**dict(zip(scopes.positional_names(node), args, strict=False)), **kwargs}
        visit = (function, node.lineno, node.col_offset, *(name for name in given if given[name] is CTX))
        if visit not in self._visited:
            self._visited.add(visit)
            scope = Scope(node, function, outer, given)
            for each in scopes.body_of(node):
                self._visit(each, scope)

    def _visit(self, node: ast.AST, scope: Scope) -> None:
        """Scan a node and its children, skipping class definitions and `with ctx.unguarded()` blocks."""
        if isinstance(node, ast.ClassDef) or _is_unguarded(node):
            return
        if isinstance(node, FunctionNode):
            for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
                self._visit(default, scope)
            if _makes_durable_call(node, scope):
                self._scan_body(node, scope.function, scope)
            return
        if isinstance(node, ast.Call):
            self._visit_call(node, scope)
        for child in ast.iter_child_nodes(node):
            self._visit(child, scope)

    def _visit_call(self, call: ast.Call, scope: Scope) -> None:
        """Report the call if it is unsafe. Otherwise scan any workflow code that it runs."""
        callee = scope.resolve(call.func)[0]
        arguments = [*call.args, *(each.value for each in call.keywords)]
        problem = unsafe_calls.problem_with(call, callee)
        if problem:
            self.findings.append(Finding(scope.function.__code__.co_filename, call.lineno, problem))
        elif _calls_its_arguments(call, callee, scope):
            for each in arguments:
                self._visit_callback(each, scope)
        else:
            self._scan_callee(call.func, call.args, call.keywords, scope)

    def _visit_callback(self, node: ast.AST, scope: Scope, depth: int = 0) -> None:
        """Scan a function that workflow code passes as a callback, or each function in a collection of callbacks."""
        found, defining_scope = scope.resolve(node)
        members: Sequence[ast.AST] = ()
        if not issubclass(type(found), ast.AST) or depth > 10:
            return
        if isinstance(found, FunctionNode):
            self._scan_body(found, defining_scope.function, defining_scope)
        elif isinstance(found, ast.Call) and found.args and defining_scope.resolve(found.func)[0] is functools.partial:
            self._scan_callee(found.args[0], found.args[1:], found.keywords, defining_scope)
        elif isinstance(found, ast.List | ast.Tuple):
            members = found.elts
        elif isinstance(found, ast.Dict):
            members = found.values
        elif isinstance(found, ast.ListComp | ast.GeneratorExp):
            members = [found.elt]
        elif isinstance(found, ast.DictComp | ast.Starred):
            members = [found.value]
        for each in members:
            self._visit_callback(each, defining_scope, depth + 1)

    def _scan_callee(self, func: ast.expr, args: list[ast.expr], keywords: list[ast.keyword], scope: Scope) -> None:
        """Scan a nested function that is called, or a helper that is given `ctx`."""
        values = [_ctx_or_unknown(each, scope) for each in args]
        named = {each.arg: CTX for each in keywords if each.arg and _ctx_or_unknown(each.value, scope) is CTX}
        callee, defining_scope = scope.resolve(func)
        if issubclass(type(callee), FunctionNode):
            self._scan_body(callee, defining_scope.function, defining_scope, values, named)
        elif named or CTX in values or _is_method_with_ctx(callee):
            self._follow(callee, values, named)


def _calls_its_arguments(call: ast.Call, callee: Any, scope: Scope) -> bool:
    """Return whether the call runs the functions that it is given as workflow code."""
    is_sort = isinstance(call.func, ast.Attribute) and call.func.attr == "sort"
    starts_branches = _ctx_method(call, scope) in ("parallel", "race")
    return is_sort or starts_branches or any(callee is each for each in _HIGHER_ORDER_FUNCTIONS)


def _has_name_for_ctx(function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether `ctx` arrives in a named parameter, and not in `*args` or `**kwargs`."""
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(each is CTX for each in args[: code.co_argcount]) or any(name in named for name in kwargs)


def _is_method_with_ctx(callee: Any) -> bool:
    """Return whether the callee is a method of an object that was built with `ctx`, as in `Billing(ctx).charge()`."""
    return type(callee) is MethodType and type(callee.__self__) is SomeInstance and callee.__self__.was_given_ctx


def _ctx_or_unknown(node: ast.expr, scope: Scope) -> Any:
    return CTX if scope.resolve(node)[0] is CTX else UNKNOWN


def _ctx_method(node: ast.AST, scope: Scope) -> str | None:
    """Return the name of the `ctx` method that the node calls, such as "step", or None for any other node."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr if scope.resolve(node.func.value)[0] is CTX else None
    return None


def _makes_durable_call(node: FunctionNode, outer: Scope) -> bool:
    """Return whether a nested function's own body calls a method of `ctx`."""
    scope = Scope(node, outer.function, outer, {})
    return any(_ctx_method(each, scope) for each in scopes.own_nodes(node))


def _is_unguarded(node: ast.AST) -> bool:
    """Return whether the node is a `with ctx.unguarded():` block."""
    managers = [each.context_expr for each in node.items] if isinstance(node, ast.With) else []
    return any(isinstance(each, ast.Call) and getattr(each.func, "attr", "") == "unguarded" for each in managers)
