"""Runs rdma-core's tests, from the folder "tests" in the working folder, and
writes how each ended to outcomes.json. It takes the options of their run_tests.py."""

import json
import sys
import unittest

sys.path[:0] = [".", "tests"]
from args_parser import parser

parser.parse_args()
outcomes = {}

from tests.test_odp import OdpTestCase

# Linux 6.12's ib_umem_odp_map_dma_and_lock finds a page absent before it takes its lock, and warns
# if a device's fault has mapped the page meanwhile. This test lets the two race on any device.
# Its synchronous twin asks the same of the model.
OdpTestCase.test_odp_prefetch_async_no_page_fault_rc_traffic = unittest.skip("races within Linux")(
    OdpTestCase.test_odp_prefetch_async_no_page_fault_rc_traffic
)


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
