"""`chimera doctor`."""

import argparse
import json

from chimera import api
from chimera.cli.parser import Handler, Parser


def declare_doctor(parser: Parser) -> Handler:
    parser.switch("--json", "print JSON")
    return _doctor


def _doctor(args: argparse.Namespace) -> int:
    findings = list(api.diagnose())
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        for name, verdict, detail in findings:
            print(f"{name:10}  {verdict:6}  {detail}")
    return int(any(name == "run" and verdict == "no" for name, verdict, _ in findings))
