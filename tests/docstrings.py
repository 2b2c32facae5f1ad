"""Runs the examples in a file's docstrings. As a program, it takes the file's path."""

import ast
import doctest
import sys
from pathlib import Path


def run_examples(path):
    """Run each docstring as a script of its own, which sees none of its module's names."""
    parser = doctest.DocTestParser()
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    )
    source = path.read_text()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            if text := ast.get_docstring(node):
                name = getattr(node, "name", path.stem)
                line = node.body[0].lineno - 1
                runner.run(
                    parser.get_doctest(text, {"__name__": "__main__"}, name, str(path), line)
                )
    assert runner.failures == 0
    assert runner.tries == source.count(">>> ")


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]))
