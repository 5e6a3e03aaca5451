"""The benchmarks' command line and CSV files. No benchmark is timed, and nothing is downloaded."""

import re
import shutil
import subprocess
import sys

import pytest

from bench.__main__ import GROUPS, find_benchmarks, main
from bench.common import report, sass
from tests.support.environment import ROOT

RESULTS = ROOT / "docs/results"
NAMES = sorted(find_benchmarks())
ONLY_IN_THE_BENCH_EXTRA = {"skimage", "torchvision"}


def test_every_documented_command_names_a_benchmark():
    named = set()
    for path in (ROOT / "README.md", ROOT / ".ci/gpu", *ROOT.glob("docs/*.md")):
        text = path.read_text("utf-8")
        assert not re.search(r"python -m bench(\.\w| --(?!help))", text), path
        named |= set(re.findall(r"python -m bench\s+(\w+)", text))
    assert named - {"NAME"} == set(NAMES)


@pytest.mark.parametrize("arguments", [[], ["--help"]], ids=str)
def test_the_list_needs_no_installed_package(arguments):
    command = [sys.executable, "-S", "-m", "bench", *arguments]  # -S hides site-packages
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert tuple(re.findall(r"^(\w+):$", listing, re.MULTILINE)) == GROUPS
    assert sorted(re.findall(r"^  (\w+) +[A-Z].*\.$", listing, re.MULTILINE)) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmarks_help_shows_how_to_run_it(name, capsys):
    try:
        with pytest.raises(SystemExit, match=r"^0$"):
            main([name, "--help"])
    except ModuleNotFoundError as error:
        if error.name not in ONLY_IN_THE_BENCH_EXTRA:
            raise
        pytest.skip(f"needs {error.name}")
    text = capsys.readouterr().out
    assert text.startswith(f"usage: python -m bench {name} ")
    assert f"\n    python -m bench {name}" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stepz"], "no benchmark is named 'stepz'. Did you mean 'steps'"),
        (["peers"], "no benchmark is named 'peers'"),
        (["--rounds", "1"], "python -m bench steps"),
    ],
)
def test_a_wrong_name_is_explained(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments)


def test_a_report_round_trips(tmp_path):
    path = tmp_path / "new folder/results.csv"
    report.Report(path).add(earlier="run")
    table = report.Report(path)
    table.add(case='with, "quotes" and µs', count=123456, ms=1.23456)
    table.add(case="empty", count=0, ms=None)
    rows = report.read_rows(path)
    assert list(rows[0]) == ["case", "count", "ms", "machine"]
    assert all("torch" in row.pop("machine") for row in rows)
    assert rows == [
        {"case": 'with, "quotes" and µs', "count": "123456", "ms": "1.235"},
        {"case": "empty", "count": "0", "ms": ""},
    ]


def test_a_resumed_file_keeps_its_rows_and_refuses_other_columns(tmp_path):
    path = tmp_path / "runs.csv"
    for seed in range(2):
        report.CsvWriter(path, resume=True).write({"seed": seed, "lr": 1.23456e-5})
    with pytest.raises(ValueError, match="has the columns"):
        report.CsvWriter(path, resume=True).write({"seed": 2, "strength": 1.0})
    assert path.read_text() == "seed,lr\n0,1.23456e-05\n1,1.23456e-05\n"


def test_the_plots_read_the_published_results(tmp_path):
    for name in ("budget_mnist.csv", "budget_lm.csv"):
        shutil.copy(RESULTS / name, tmp_path)
    main(["budget_plot", str(tmp_path)])
    main(["steps_plot", str(RESULTS / "steps_cpu.csv"), "--out", str(tmp_path / "steps.png")])
    assert {path.name for path in tmp_path.glob("*.png")} == {"budget.png", "steps.png"}


def test_instructions_are_counted_along_the_path_of_ordinary_values():
    program = [
        "S2R R0, SR_TID.X",
        "LDG.E.64 R2, [R2]",  # 0x10: the search for the span
        "@P0 BRA 0x10",
        "@P1 BRA 0x50",  # 0x30: the main loop. This branch skips a load, so it is not taken.
        "LDG.E.128 R4, [R2]",
        "@!P2 BRA 0x80",  # the longer side is the fast path, as the other one calls
        "CALL.REL.NOINC 0x130",
        "BRA 0xb0",
        *["FFMA R4, R4, R4, R4"] * 3,
        "@!P3 BRA 0xd0",  # skips a guard
        "FSEL R4, R4, RZ, P4",
        "@P5 STG.E.128 [R2], R4",
        "@P6 BRA 0x30",
        "IADD3 R0, R0, 0x1, RZ",
        "@P0 EXIT",
        "STG.E [R2], R4",
        "EXIT",
        "RET.REL.NODEC R0 0x0",
    ]
    count = sass.count("".join(f"/*{16 * i:04x}*/ {text} ;\n" for i, text in enumerate(program)))
    opcodes = [instruction.opcode[:3] for instruction in count.main_loop]
    assert opcodes == ["BRA", "LDG", "BRA", "FFM", "FFM", "FFM", "BRA", "STG", "BRA"]
    assert (len(count.search_loop), count.rest) == (2, 5)
