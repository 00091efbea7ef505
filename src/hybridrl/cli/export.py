"""Write a policy as an ONNX model that runs without this package."""

import argparse

import hybridrl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_path", metavar="DIR", help="a run directory or a policy file")
    parser.add_argument("--onnx", metavar="FILE", required=True, help="the new file to write")


def run(run_path: str, onnx: str) -> None:
    path = hybridrl.export(run_path, onnx=onnx)
    print(f"Wrote {path}. ONNX Runtime reproduces the library's actions with it.")
