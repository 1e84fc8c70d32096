import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_script():
    """Run source fragments in a new process, for state that lasts as long as a process does."""

    def run(*fragments, expect_error=False, **environment):
        """Return the words of stdout, or the last line of stderr with `expect_error`."""
        inherited = {name: x for name, x in os.environ.items() if name != "OMP_NUM_THREADS"}
        imports = "import numpy as np, crossent as ce"
        command = [sys.executable, "-c", "\n".join([imports, *map(textwrap.dedent, fragments)])]
        result = subprocess.run(
            command, env=inherited | environment, capture_output=True, text=True, timeout=180
        )
        assert (result.returncode != 0) == expect_error, result.stderr
        return result.stderr.splitlines()[-1] if expect_error else result.stdout.split()

    return run
