"""Lists the benchmarks, or runs the one that the command line names."""

import ast
import os
import sys
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

GROUPS = ("speed", "memory", "forgetting")


def find_benchmarks() -> dict[str, Path]:
    """Returns each benchmark's source file by its name, group by group."""
    folders = (Path(__file__).parent / group for group in GROUPS)
    return {path.stem: path for folder in folders for path in sorted(folder.glob("[!_]*.py"))}


def summary(path: Path) -> str:
    """Returns the first line of a module's docstring. Importing the module would load torch."""
    docstring = ast.get_docstring(ast.parse(path.read_text("utf-8"))) or ""
    return docstring.partition("\n")[0]


def usage(benchmarks: dict[str, Path]) -> str:
    lines = ["usage: python -m bench NAME [options]"]
    width = max(map(len, benchmarks))
    for group in GROUPS:
        lines += ["", f"{group}:"]
        for name, path in benchmarks.items():
            if path.parent.name == group:
                lines.append(f"  {name:{width}}  {summary(path)}")
    return "\n".join([*lines, "", "`python -m bench NAME --help` describes one benchmark."])


def main(argv: list[str]) -> None:
    benchmarks = find_benchmarks()
    if not argv or argv[0] in ("-h", "--help"):
        print(usage(benchmarks))
        return
    name, *options = argv
    if name.startswith("-"):
        raise SystemExit(
            f"error: name a benchmark before {name}. To time optimizer steps, run "
            "`python -m bench steps [options]`. `python -m bench` lists all benchmarks."
        )
    if name not in benchmarks:
        similar = get_close_matches(name, benchmarks, n=1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        raise SystemExit(
            f"error: no benchmark is named {name!r}.{hint} `python -m bench` lists all benchmarks."
        )
    try:
        import_module(f"bench.{benchmarks[name].parent.name}.{name}").main(options)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("lifelong_kernels."):
            error.add_note('`pip install -e ".[bench]"` installs what the benchmarks need.')
        raise


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would log into the tables
    main(sys.argv[1:])
