"""Lists the benchmarks, or runs one. Each takes --help.

python -m scripts.benchmarks
python -m scripts.benchmarks step --crop 320
"""

import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

# Every module of this folder is a benchmark, with a docstring and a `main(arguments)`.
BENCHMARKS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def summary(path: Path) -> str:
    """Reads a module's first line without importing it, since its dependencies may be missing."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n")[0]


def main(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in BENCHMARKS:
        import_module(f"scripts.benchmarks.{name}").main(rest)
    elif name in ("-h", "--help"):
        print(__doc__)
        for name, path in BENCHMARKS.items():
            print(f"{name:<12}{summary(path)}")
    else:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
