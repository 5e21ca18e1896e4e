import ast
import re

from support import corpus


def makers_in(path):
    for function in ast.walk(ast.parse(path.read_text())):
        if isinstance(function, ast.FunctionDef):
            calls = (ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call))
            if {"hints.command", "hints.arguments"} & set(calls):
                yield f"{path.stem}:{function.name}"


def test_every_function_that_makes_a_hint_has_a_test_that_follows_it():
    makers = {maker for path in (corpus.ROOT / "ckpt_cli").rglob("*.py") for maker in makers_in(path)}
    tests = "".join(path.read_text() for path in (corpus.ROOT / "tests").rglob("test_*.py"))
    marks = re.findall(r"^@follows\((.*?)\)", tests, re.MULTILINE | re.DOTALL)
    assert makers == {maker for mark in marks for maker in re.findall(r'"(.*?)"', mark)}
