"""Write a run's report, one self-contained HTML page."""

import argparse

import hybridrl
from hybridrl.cli.results import describe_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run directory, finished or not")
    parser.add_argument("--out", metavar="FILE", help="the output file (default DIR/report.html)")


def run(directory: str, out: str | None) -> None:
    from hybridrl.runs.storage.report_file import read_summary

    path = hybridrl.report(directory, out)
    print(f"{describe_summary(read_summary(directory))}\nThe report is {path}.")
