"""A RunConfig decides both the fork that runs a case and the first lines of its script."""

import ast
import re
from dataclasses import replace

import pytest
from builders import call
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import codec
from fuzzcrash.case.config import SEVERAL_THREADS, Allocator, Device, Guard, Mode, RunConfig
from fuzzcrash.case.model import Case
from fuzzcrash.triage.script import repro

CALLS = (call("tf.abs", x=1),)
configs = st.builds(
    RunConfig,
    st.sampled_from(Mode),
    st.sampled_from(Device),
    st.sampled_from([None, True, False]),
    st.sampled_from(Guard),
    st.sampled_from(Allocator),
    st.sampled_from([1, SEVERAL_THREADS]),
    st.integers(1, codec.MOST_REPEATS),
)


@given(configs)
def test_every_configuration_is_stored_whole(config):
    assert codec.decode(codec.encode(Case(CALLS, config))).config == config


@given(configs, st.sampled_from(Mode), st.integers(1, 9))
def test_the_mode_and_the_repeats_need_no_child_of_their_own(config, mode, repeats):
    child = config.of_its_child()
    assert replace(config, mode=mode, repeats=repeats).of_its_child() == child
    assert (child.guard, child.allocator, child.threads) == (config.guard, config.allocator, config.threads)
    assert child.of_its_server() == config.of_its_server()


def test_a_case_leaves_its_allocator_on_the_gpu_behind():
    unpooled = Case(CALLS, RunConfig(device=Device.GPU, allocator=Allocator.UNPOOLED))
    pooled = Case(CALLS, RunConfig(allocator=Allocator.POOLED))
    assert (unpooled.on_the_cpu(), pooled.on_the_cpu(), Case(CALLS, side="gpu").on_the_cpu()) == (
        Case(CALLS),
        pooled,
        Case(CALLS),
    )


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (RunConfig(), []),
        (RunConfig(onednn=False), ["TF_ENABLE_ONEDNN_OPTS"]),
        (RunConfig(threads=SEVERAL_THREADS), ["TF_NUM_INTRAOP_THREADS"]),
        (
            RunConfig(onednn=True, allocator=Allocator.POOLED),
            ["TF_ENABLE_ONEDNN_OPTS", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"],
        ),
    ],
)
def test_a_script_sets_what_its_fork_had(sandbox, config, names):
    script = repro.standalone(Case(CALLS, config), sandbox.environment)
    in_the_script = dict(re.findall(r'os.environ\["(\w+)"\] = "(\w+)"', script))
    (outcome,) = sandbox.fork(["import os\n__answer__ = dict(os.environ)"], config)
    in_the_fork = ast.literal_eval(outcome.text)
    assert in_the_script == {name: in_the_fork[name] for name in names}
