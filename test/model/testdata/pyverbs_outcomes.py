"""Runs rdma-core's tests, from the folder "tests" in the working folder, and
writes how each ended to outcomes.json. It takes the options of their run_tests.py."""

import json
import sys
import unittest

sys.path[:0] = [".", "tests"]
from args_parser import parser

parser.parse_args()
outcomes = {}


class Result(unittest.TextTestResult):
    def addSuccess(self, test):
        super().addSuccess(test)
        outcomes[test.id()] = {"Status": "passed"}


result = unittest.main(module="tests", exit=False, testRunner=unittest.TextTestRunner(resultclass=Result)).result
for status, tests in (("skipped", result.skipped), ("failed", result.errors + result.failures)):
    for test, detail in tests:
        outcomes[test.id()] = {"Status": status, "Detail": detail}
with open("outcomes.json", "w") as file:
    json.dump(outcomes, file)
