"""Follows a class's `__init__` with a config whose settings are symbols, and takes both sides of every branch.

A plain value is a formula, as text. A module is a tuple, as `expected.py` describes them. Whatever is not
understood becomes `OPEN`, of which no claim is made.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import inspect
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.activations import ACT2FN, get_activation

from ckpt_cli.core.models.hub_names.formulas import FUNCTIONS, UnknownError, evaluate
from hub_names.torch_layers import NOTHING, OPEN, UNKNOWN, choice, torch_call

_LONGEST_FORMULA = 600
_DEEPEST_CALL = 14
_TYPE_TESTS = {"list": "is_list", "tuple": "is_list", "Iterable": "is_list", "int": "is_int", "str": "is_str"}
_AUTO = {"AutoModel": "MAPPING", "AutoModelForCausalLM": "FOR_CAUSAL_LM_MAPPING"}
_TRAINED_ACTIVATIONS = ["prelu", "xielu"]
_EMPTY_LIST = ("list",)
_RAISED, _RESULT = "<raised>", "<result>"

Scope = dict[str, Any]
"""Local variables, and the attributes of the object that is being built, as `self.NAME`."""


@dataclass(frozen=True, eq=False)
class Known:
    """A class, function or package of Python's own."""

    value: Any


@dataclass(frozen=True)
class Altered:
    """A config with some settings replaced."""

    config: str
    settings: tuple[tuple[str, Any], ...]


@functools.lru_cache(8)
def _functions_in(file: str) -> dict[int, ast.FunctionDef]:
    found = {}
    for top in ast.parse(Path(file).read_text()).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef):
                found[min(each.lineno for each in [node, *node.decorator_list])] = node
    return found


@functools.cache
def folded(formula: str) -> str:
    if len(formula) > _LONGEST_FORMULA:
        return UNKNOWN
    with contextlib.suppress(UnknownError):
        if len(text := repr(evaluate(formula, {}))) < 80 and "inf" not in text and "nan" not in text:
            return f"({text})" if text.startswith("-") else text
    return formula


def formula_of(value: Any) -> str:
    match value:
        case str():
            return value
        case ("if", test, one, other):
            return folded(f"({formula_of(one)} if {test} else {formula_of(other)})")
        case ("list", *members) if all(each[0] == "each" for each in members):
            return folded(f"[{', '.join(formula_of(each[1]) for each in members)}]")
    return UNKNOWN


def _plain(value: Any) -> Any:
    return value if isinstance(value, tuple) and value[0] == "values" else formula_of(value)


def _lifted(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return folded(repr(value))
    return Known(value)


def _as_list(value: Any) -> Any:
    match value:
        case ("list", *_):
            return value
        case ("if", test, one, other):
            return ("list", ("if", test, _as_list(one), _as_list(other)))
    return _EMPTY_LIST if value == "None" else ("list", OPEN)


def _merged(test: str, one: Any, other: Any) -> Any:
    if isinstance(one, tuple) and isinstance(other, tuple) and one[0] == other[0] == "list" and one != other:
        shared = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
        at = min(len(one), len(other)) if shared is None else shared
        return (*one[:at], ("if", test, ("list", *one[at:]), ("list", *other[at:])))
    merged = choice(test, one, other)
    return formula_of(merged) if isinstance(one, str) and isinstance(other, str) else merged


def _key(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("self"), name):
            return f"self.{name}"
    return None


def _undecorated(function: Any) -> Any:
    """The decorator for kernels keeps the class's own `__init__` only in its closure."""
    function = inspect.unwrap(function)
    if getattr(function, "__name__", "") == "new_init":
        inner = (cell.cell_contents for cell in function.__closure__)
        return _undecorated(next(each for each in inner if "init" in getattr(each, "__name__", "")))
    return function


def _activation(name: str) -> Any:
    return choice(folded(f"({name} in {_TRAINED_ACTIVATIONS})"), OPEN, NOTHING)


def built(module_class: type, arguments: list[Any], keywords: Scope, loops: int = 0, depth: int = 0) -> Any:
    scope: Scope = {}
    Frame(module_class, module_class.__init__, loops, depth).run(scope, arguments, keywords)
    if "self.*" in scope:
        return OPEN
    return ("module", tuple((key[5:], value) for key, value in scope.items() if key.startswith("self.")))


class Frame:
    """One call of a function. `owner` is the class of its `self`."""

    def __init__(self, owner: type | None, function: Any, loops: int, depth: int, config: str | None = None) -> None:
        self.owner, self.function, self.loops, self.depth = owner, _undecorated(function), loops, depth
        self.config = config
        """The formula of `self`, if that is a config."""

    def run(self, outer: Scope, arguments: list[Any], keywords: Scope) -> Any:
        code = getattr(self.function, "__code__", None)
        is_followed = code and "/transformers/" in code.co_filename and self.depth < _DEEPEST_CALL
        node = _functions_in(code.co_filename).get(code.co_firstlineno) if is_followed else None
        if node is None:
            if self.owner and not self.config:
                outer["self.*"] = OPEN
            return OPEN
        scope = {key: value for key, value in outer.items() if key.startswith("self.")}
        names = [each.arg for each in node.args.args if each.arg != "self"]
        defaults = dict(zip(reversed(names), reversed(node.args.defaults), strict=False))
        defaults |= {each.arg: value for each, value in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)}
        given = dict(zip(names, arguments, strict=False)) | keywords
        for name in {*names, *defaults}:
            is_default = name not in given and defaults.get(name) is not None and "**" not in given
            scope[name] = self.value(defaults[name], {}) if is_default else given.get(name, OPEN)
        if node.args.kwarg:
            scope[node.args.kwarg.arg] = Known({key: each for key, each in keywords.items() if key not in names})
        self.block(node.body, scope)
        outer.update({key: value for key, value in scope.items() if key.startswith("self.")})
        return scope.get(_RESULT, "None")

    def block(self, statements: list[ast.stmt], scope: Scope) -> None:
        for at, statement in enumerate(statements):
            match statement:
                case ast.If(test, body, orelse):
                    leaves = any(isinstance(each, ast.Return | ast.Continue) for each in ast.walk(statement))
                    rest = statements[at + 1 :] if leaves else []
                    self._branch(formula_of(self.value(test, scope)), [*body, *rest], [*orelse, *rest], scope)
                    if leaves:
                        return
                case ast.Return(value):
                    scope[_RESULT] = self.value(value, scope) if value else "None"
                    return
                case ast.Continue():
                    return
                case ast.Raise():
                    scope[_RAISED] = "True"
                    return
                case ast.Assign(targets, value):
                    found = self.value(value, scope)
                    for target in targets:
                        self._assign(target, found, scope)
                case ast.AnnAssign(target, _, value) if value:
                    self._assign(target, self.value(value, scope), scope)
                case ast.AugAssign(target, sign, value):
                    self._assign(target, self.value(ast.BinOp(target, sign, value), scope), scope)
                case ast.For(target, values, body) if not any(isinstance(n, ast.Break) for n in ast.walk(statement)):
                    self._loop(target, values, body, scope)
                case ast.With(_, body):
                    self.block(body, scope)
                case ast.Expr(ast.Call() as call):
                    self._effect(call, scope)
                case ast.Expr() | ast.Assert() | ast.Pass():
                    pass
                case _:
                    scope.update(dict.fromkeys(self._changed([statement]), OPEN))

    def _branch(self, test: str, body: list[ast.stmt], orelse: list[ast.stmt], scope: Scope) -> None:
        with contextlib.suppress(UnknownError):
            return self.block(body if evaluate(test, {}) else orelse, scope)
        one, other = dict(scope), dict(scope)
        self.block(body, one)
        self.block(orelse, other)
        if _RAISED in one or _RAISED in other:
            return scope.update(other if _RAISED in one else one)
        for key in {**one, **other}:
            unset = f"{self.config}.{key[5:]}" if self.config and re.fullmatch(r"self\.\w+", key) else "None"
            scope[key] = _merged(test, one.get(key, unset), other.get(key, unset))
        return None

    def _changed(self, statements: list[ast.stmt]) -> set[str]:
        keys = set()
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                keys.add(self._root(node))
            elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "insert", "pop"):
                keys.add(self._root(node.value))
        return keys - {None}

    def _root(self, node: ast.expr) -> str | None:
        while _key(node) is None and isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return _key(node)

    def _loop(self, target: ast.expr, values: ast.expr, body: list[ast.stmt], scope: Scope) -> None:
        """What one round leaves for the next is unknown, but for the members that it adds to a list."""
        name, formula, changed = f"i{self.loops}", formula_of(self.value(values, scope)), self._changed(body)
        lists = {key for key in changed if isinstance(scope.get(key), tuple) and scope[key][0] == "list"}
        before = ("each", OPEN)
        inner = scope | dict.fromkeys(changed, OPEN) | dict.fromkeys(lists, ("list", before, OPEN))
        self._assign(target, name, inner)
        self.loops += 1
        self.block(body, inner)
        self.loops -= 1
        for key, value in inner.items():
            if key in lists and value[:3] == ("list", before, OPEN):
                scope[key] = (*scope[key], ("for", name, formula, ("list", *value[3:])))
            elif key != _RAISED and (key in changed or value != scope.get(key)):
                scope[key] = OPEN

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if key := _key(target):
            scope[key] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for index, each in enumerate(target.elts):
                self._assign(each, folded(f"{formula_of(value)}[{index}]"), scope)
        elif isinstance(target, ast.Attribute):
            self._assign(target.value, self._with(self.value(target.value, scope), target.attr, value), scope)
        elif key := self._root(target):
            scope[key] = OPEN

    def _with(self, holder: Any, name: str, value: Any) -> Any:
        match holder:
            case ("module", children):
                return ("module", tuple((dict(children) | {name: value}).items()))
            case Altered(config, settings):
                return Altered(config, (*settings, (name, value)))
            case str():
                return holder if name.startswith("_") else Altered(holder, ((name, value),))
        return holder if isinstance(value, str) and value != "None" and name != "data" else OPEN

    def _effect(self, call: ast.Call, scope: Scope) -> None:
        match call:
            case ast.Call(ast.Attribute(holder, "append" | "extend" as method), [argument]):
                added = self.value(argument, scope)
                members = [("each", added)] if method == "append" else _as_list(added)[1:]
                self._assign(holder, (*_as_list(self.value(holder, scope)), *members), scope)
            case ast.Call(ast.Attribute(ast.Name("self"), "post_init")):
                pass
            case ast.Call(
                ast.Attribute(ast.Name("self"), "register_buffer" | "register_parameter" | "add_module"),
                [name, value, *_],
            ) | ast.Call(ast.Name("setattr"), [ast.Name("self"), name, value]):
                flags = [each.value for each in call.keywords if each.arg == "persistent"]
                found = self.value(value, scope)
                if getattr(call.func, "attr", "") == "register_buffer":
                    found = torch_call(
                        torch.nn.Buffer, [_plain(found)], {"persistent": self._one(flags + call.args[2:], scope)}
                    )
                spelled = re.fullmatch(r"'(\w+)'", formula_of(self.value(name, scope)))
                scope[f"self.{spelled[1]}" if spelled else "self.*"] = found
            case ast.Call(ast.Attribute(holder, "add_module" | "insert" | "update" | "pop")) if self._root(holder):
                scope[self._root(holder)] = OPEN
            case _:
                self.value(call, scope)
                if "_norm" in ast.unparse(call.func):  # weight_norm and spectral_norm rename a layer's weight
                    scope.update({key: OPEN for each in call.args if (key := self._root(each))})

    def _one(self, nodes: list[ast.expr], scope: Scope) -> str:
        return formula_of(self.value(nodes[0], scope)) if nodes else "True"

    def value(self, node: ast.expr, scope: Scope) -> Any:
        def text(inner: ast.expr | None) -> str:
            return "" if inner is None else formula_of(self.value(inner, scope))

        if (key := _key(node)) in scope:
            return scope[key]
        match node:
            case ast.Constant(value):
                return _lifted(value)
            case ast.Name("self"):
                return self.config or OPEN
            case ast.Name(name):
                names = {**vars(builtins), **self.function.__globals__} if hasattr(builtins, name) else None
                names = names or self.function.__globals__
                return _lifted(names[name]) if name in names else OPEN
            case ast.Attribute(ast.Name("self"), name) if not self.config:
                return _lifted(getattr(self.owner, name)) if hasattr(self.owner, name) else OPEN
            case ast.Attribute(holder, name):
                return self._attribute(self.value(holder, scope), name)
            case ast.List(members) | ast.Tuple(members):
                starred = (isinstance(each, ast.Starred) for each in members)
                return OPEN if any(starred) else ("list", *(("each", self.value(each, scope)) for each in members))
            case ast.ListComp(member, [loop]) | ast.GeneratorExp(member, [loop]):
                body: ast.stmt = ast.Expr(ast.Call(ast.Attribute(ast.Name("<list>"), "append"), [member], []))
                for test in loop.ifs:
                    body = ast.If(test, [body], [])
                inner = scope | {"<list>": _EMPTY_LIST}
                self._loop(loop.target, loop.iter, [body], inner)
                return inner["<list>"]
            case ast.IfExp(test, one, other):
                return _merged(text(test), self.value(one, scope), self.value(other, scope))
            case ast.BoolOp(kind, values):
                return folded(f"({(' or ' if isinstance(kind, ast.Or) else ' and ').join(map(text, values))})")
            case ast.UnaryOp(sign, operand):
                return folded(f"({ast.unparse(ast.UnaryOp(sign, ast.Name(text(operand))))})")
            case ast.BinOp(left, sign, right):
                one, other = self.value(left, scope), self.value(right, scope)
                if isinstance(one, str) and isinstance(other, str):
                    return folded(f"({ast.unparse(ast.BinOp(ast.Name(one), sign, ast.Name(other)))})")
                if isinstance(sign, ast.Add) and all(isinstance(n, tuple) and n[0] == "list" for n in (one, other)):
                    return (*one, *other[1:])
                if isinstance(one, str) != isinstance(other, str):
                    for each in (one, other):
                        if isinstance(each, tuple) and each[0] == "values":
                            return each
                formulas = formula_of(one), formula_of(other)
                if not any(UNKNOWN in each for each in formulas):
                    return folded(f"({ast.unparse(ast.BinOp(ast.Name(formulas[0]), sign, ast.Name(formulas[1])))})")
            case ast.Compare(left, [comparison], [right]):
                return folded(
                    f"({ast.unparse(ast.Compare(ast.Name(text(left)), [comparison], [ast.Name(text(right))]))})"
                )
            case ast.Subscript(values, ast.Slice(start, stop, step)):
                return self._of_formula(text(values), f"[{text(start)}:{text(stop)}:{text(step)}]")
            case ast.Subscript(values, index):
                holder = self.value(values, scope)
                if isinstance(holder, Known) and holder.value is ACT2FN:
                    return _activation(text(index))
                if isinstance(holder, Known) and type(holder.value) is dict and len(holder.value) < 9:
                    chosen: Any = OPEN
                    for name, each in holder.value.items():
                        chosen = choice(folded(f"({text(index)} == {str(name)!r})"), _lifted(each), chosen)
                    return chosen
                return self._of_formula(formula_of(holder), f"[{text(index)}]")
            case ast.Call():
                return self._call(node, scope)
        return OPEN

    def _of_formula(self, formula: str, ending: str) -> Any:
        return OPEN if UNKNOWN in formula or formula[0].isdigit() else folded(formula + ending)

    def _attribute(self, holder: Any, name: str) -> Any:
        match holder:
            case Known(value):
                return _lifted(getattr(value, name)) if hasattr(value, name) else OPEN
            case Altered(config, settings):
                return dict(settings).get(name, f"{config}.{name}")
            case ("module", children):
                return dict(children).get(name, OPEN)
            case ("if", test, one, other):
                return _merged(test, self._attribute(one, name), self._attribute(other, name))
            case str():
                return self._of_formula(holder, f".{name}")
        return OPEN

    def _call(self, call: ast.Call, scope: Scope) -> Any:
        arguments, keywords = [], {}
        for each in call.args:
            if not isinstance(each, ast.Starred):
                arguments.append(self.value(each, scope))
            elif ast.unparse(call.func).endswith("Sequential") and len(call.args) == 1:
                return _as_list(self.value(each.value, scope))
            else:
                keywords["**"] = OPEN
                break
        for each in call.keywords:
            found = self.value(each.value, scope)
            is_passed_on = not each.arg and isinstance(found, Known) and isinstance(found.value, dict)
            keywords |= found.value if is_passed_on else {each.arg or "**": found}
        match call.func:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return self._inherited(name, arguments, keywords, scope)
            case ast.Attribute(ast.Name("self"), name) if inspect.isfunction(getattr(self.owner, name, None)):
                frame = Frame(self.owner, getattr(self.owner, name), self.loops, self.depth + 1, self.config)
                return frame.run(scope, arguments, keywords) if "/models/" in inspect.getfile(frame.function) else OPEN
            case ast.Attribute(ast.Name("kwargs"), "get" | "pop") if self.config and arguments:
                name = str(ast.literal_eval(arguments[0])) if arguments[0].startswith("'") else UNKNOWN
                return _merged(f"has(raw, {name!r})", f"raw.{name}", [*arguments, "None"][1])
            case ast.Attribute(holder, "get_text_config"):
                return self._of_formula(f"text_of({formula_of(self.value(holder, scope))})", "")
            case ast.Attribute(holder, "_from_config" | "from_config") if arguments or "config" in keywords:
                return self._applied(self.value(holder, scope), [*arguments, keywords.get("config")][:1], {})
            case ast.Name("isinstance"):
                kinds = call.args[1].elts if isinstance(call.args[1], ast.Tuple) else [call.args[1]]
                tests = {_TYPE_TESTS.get(ast.unparse(each).rpartition(".")[2]) for each in kinds}
                return (
                    UNKNOWN if None in tests or len(tests) > 1 else folded(f"{tests.pop()}({formula_of(arguments[0])})")
                )
            case ast.Name("getattr" | "hasattr" as function) if isinstance(call.args[1], ast.Constant):
                holder, name = arguments[0], call.args[1].value
                is_set = isinstance(holder, Altered) and name in dict(holder.settings)
                config = holder.config if isinstance(holder, Altered) else formula_of(holder)
                test = "True" if is_set else f"has({config}, {name!r})"
                found = self.value(ast.Attribute(call.args[0], name), scope)
                if f"self.{name}" in scope and _key(call.args[0]) == "self":
                    test = "True" if self.config else UNKNOWN
                return test if function == "hasattr" else _merged(test, found, arguments[2]) if arguments[2:] else found
        return self._applied(self.value(call.func, scope), arguments, keywords)

    def _inherited(self, name: str, arguments: list[Any], keywords: Scope, scope: Scope) -> Any:
        order = self.owner.__mro__ if self.owner else ()
        own = [at for at, each in enumerate(order) if _undecorated(vars(each).get(name, len)) is self.function]
        parent = next((each for each in order[own[-1] + 1 :] if name in vars(each)), None) if own else None
        if parent is PreTrainedModel:
            scope["self.config"] = [*arguments, keywords.get("config", OPEN)][0]
        elif parent is not None and parent.__module__.startswith("torch.") and parent is not torch.nn.Module:
            layer = torch_call(parent, list(map(_plain, arguments)), keywords)
            scope.update({f"self.{key}": each for key, each in layer[1]} if layer[0] == "module" else {"self.*": OPEN})
        elif parent not in (torch.nn.Module, object) and not (self.config and ".models." not in parent.__module__):
            frame = Frame(self.owner, getattr(parent, name, None), self.loops, self.depth + 1, self.config)
            return frame.run(scope, arguments, keywords)
        return "None"

    def _applied(self, callee: Any, arguments: list[Any], keywords: Scope) -> Any:
        if isinstance(callee, tuple) and callee[0] == "if":
            return choice(callee[1], *(self._applied(each, arguments, keywords) for each in callee[2:]))
        function = callee.value if isinstance(callee, Known) else None
        name, home = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
        if function in (copy.copy, copy.deepcopy):
            return arguments[0]
        if function is get_activation and arguments:
            return _activation(formula_of(arguments[0]))
        if name in FUNCTIONS and home in ("builtins", "math") and not keywords:
            return folded(f"{name}({', '.join(map(formula_of, arguments))})")
        if function is torch.nn.ModuleList:
            return _as_list(arguments[0]) if arguments else _EMPTY_LIST
        if function is torch.nn.Sequential:
            return OPEN if keywords or arguments == [OPEN] else ("list", *(("each", each) for each in arguments))
        if home.startswith("torch"):
            return torch_call(function, list(map(_plain, arguments)), {k: _plain(v) for k, v in keywords.items()})
        config = [*arguments, keywords.get("config")][0]
        is_config_alone = isinstance(config, str) and len(arguments) + len(keywords) == 1
        if name in _AUTO and is_config_alone:
            return ("auto", _AUTO[name], config)
        if isinstance(function, type) and issubclass(function, torch.nn.Module):
            is_public = name in getattr(inspect.getmodule(function), "__all__", ())
            if issubclass(function, PreTrainedModel) and is_config_alone and is_public:
                return ("model", name, config)
            if function.__init__ is torch.nn.Module.__init__:
                return NOTHING
            return built(function, arguments, keywords, self.loops, self.depth + 1)
        if inspect.isfunction(function) and ".models." in home:
            return Frame(None, function, self.loops, self.depth + 1).run({}, arguments, keywords)
        return OPEN
