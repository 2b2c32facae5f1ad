import subprocess

import pytest

from tests.support import ROOT, clean_environment


@pytest.mark.parametrize("script", ["quickstart.sh", "test.sh"])
@pytest.mark.parametrize(
    ("variable", "remedy"), [("JAVA_HOME", "Java 17 or later"), ("PYTHON", "Python 3.11 or later")]
)
def test_a_missing_java_or_python_gets_one_line(tmp_path, script, variable, remedy):
    variables = clean_environment(**{variable: str(tmp_path)})
    done = subprocess.run(
        [ROOT / "scripts" / script], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and remedy in done.stderr
