"""The command, on fork servers that the tests keep running. Starting a pair takes longer than most tests do."""

import contextlib
import dataclasses
import os
import pickle
import runpy

from fuzzcrash.sandbox import runner

RUNNING = pickle.loads(bytes.fromhex(os.environ.pop("RUNNING_SERVERS")))
open_its_own = runner.open_sandbox


def open_sandbox(environment, limits=None):
    for running, addresses in RUNNING:
        if running == dataclasses.replace(environment, model=None):
            return contextlib.nullcontext(runner.Sandbox(environment, limits or runner.Limits(), {}, addresses))
    return open_its_own(environment, limits)


runner.open_sandbox = open_sandbox
runpy.run_module("fuzzcrash", run_name="__main__")
