"""`python -m jaxq.serve` is another spelling of `python -m jaxq serve`."""

import runpy
import sys

sys.argv.insert(1, "serve")
runpy.run_module("jaxq", run_name="__main__")
