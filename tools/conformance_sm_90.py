"""Run a conformance script, which has no flag for the architecture, with sm_90 as the default.

python tools/conformance_sm_90.py ../shared/conformance.py results FOLDER --target cuda-sim
"""

import functools
import importlib
import sys
from pathlib import Path

import terrace

# At the top level, since the script's worker processes import this file again.
terrace.compile = functools.partial(terrace.compile, arch="sm_90")

if __name__ == "__main__":
    script = Path(sys.argv.pop(1)).resolve()
    sys.path.insert(0, str(script.parent))
    sys.exit(importlib.import_module(script.stem).main())
