"""The line that an op is blamed on."""

import pytest

from tests.oracle import run_script


@pytest.mark.parametrize("library", ["torch", "torchax"])
def test_lines_skip_the_libraries_under_a_pytorch_model_and_import_neither(library, tmp_path):
    (tmp_path / library).mkdir()
    (tmp_path / library / "__init__.py").write_text("def call(fn):\n    return fn()\n")
    printed = run_script(f"""\
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from autopar.ir.origin import users_line
        print(users_line(), {library!r} in sys.modules)
        import {library}
        print({library}.call(users_line))
    """)
    assert printed.split() == ["<string>:4", "False", "<string>:6"]
