"""The coordinator's decisions and its files, judged by the core. No cluster is needed."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runward
from runward._fields import TALLIES
from runward.targets.local import LocalTarget
from runward.targets.ray import plan, store
from runward.targets.ray.schedule import Schedule

BATCH = "b-0123456789ab"
ENDINGS = {
    "succeeded": '"outcome":"exited","exit_code":0',
    "failed": '"outcome":"exited","exit_code":1',
    "lost": '"outcome":"lost"',
}
STARTED = '"at_us":1,"pid":2,"runner_pid":3,"whole_tree":true,'
STARTED += '"seat":{"keeper":"0","number":1},"output_at":[0,0]'


class Simulation:
    """A coordinator whose nodes do whatever the test draws."""

    def __init__(self, home, tasks, options):
        self.tasks, self.began = tasks, Counter()
        self.core = LocalTarget(str(home)).client
        self.directory = store.BatchDirectory(home, BATCH)
        header = {"place": {"workspace": "w"}, "concurrency": 3, "request": ""}
        plan.save(self.directory, {**header, "options": {**options, "defaults": {}}}, tasks)
        self.directory.open_round(1, {}, "1")
        self.recover()

    def recover(self):
        lines = store.lines_of(self.directory.journal.read_bytes())
        self.schedule = Schedule(plan.Plan(self.directory), (line for line, _ in lines))
        self.write()

    def write(self, share=1.0):
        text = "".join(self.schedule.unwritten)
        self.schedule.unwritten.clear()
        store.write(self.directory.journal, f"\n{text[: int(len(text) * share)]}".encode())

    def step(self, action, pick):
        schedule = self.schedule
        held = sorted(schedule.holders)
        if action == "stop":
            schedule.stop(None)
        elif action == "stop_task":
            schedule.stop_task(pick % len(self.tasks), None)
        elif action == "hand_out" or not held:
            chunk = schedule.hand_out("node", 2, pick % 4 + 1)
            for task in chunk.tasks if chunk else ():
                needs = self.tasks[task]["depends_on"]
                assert all(schedule.tallies[int(each)] == "succeeded" for each in needs)
        else:
            task = held[pick % len(held)]
            chunk, position = schedule.holders[task]
            if position in chunk.started:
                tally = action if action in ENDINGS else "succeeded"
                schedule.end(task, tally, ENDINGS[tally])
            elif action == "give_back":
                schedule.take_back([task])
            else:
                self.began[task, schedule.attempts[task]] += 1
                schedule.start(task, STARTED)
                self.write()

    def check(self):
        query = {"tallies": [], "as_finished": False, "limit": 99}
        page = json.loads(self.core.tasks('{"workspace":"w"}', BATCH, json.dumps(query)))
        ours = self.schedule
        assert [task["attempt"] for task in page["tasks"]] == ours.attempts
        assert [task["state"] == "finished" for task in page["tasks"]] == [*map(bool, ours.tallies)]
        assert {tally: page["status"][tally] for tally in TALLIES} == ours.summary()["counts"]
        assert set(self.began.values()) <= {1}
        return page["status"]


@st.composite
def graphs(draw):
    order = draw(st.permutations(range(draw(st.integers(1, 10)))))
    needs = {
        task: draw(st.sets(st.sampled_from(order[:rank]), max_size=2)) if rank else ()
        for rank, task in enumerate(order)
    }
    return [{"argv": ["x"], "depends_on": [*map(str, needs[task])]} for task in sorted(order)]


ACTIONS = [*["hand_out", "give_back", *ENDINGS] * 5, "stop_task", "stop_task", "stop"]
steps = st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99), st.none() | st.floats(0, 1))
options = st.fixed_dictionaries(
    {},
    optional={
        "retries": st.integers(0, 2),
        "retry_lost": st.booleans(),
        "max_failures": st.integers(1, 3),
    },
)


@settings(max_examples=60)
@given(graphs(), options, st.lists(steps, min_size=20, max_size=50))
def test_the_core_agrees_after_any_decision_and_a_crash_at_any_byte(tasks, options, steps):
    with tempfile.TemporaryDirectory() as home:
        world = Simulation(Path(home), tasks, options)
        for round in (1, 2):
            for action, pick, crash_at in steps:
                world.step(action, pick)
                world.write(1 if crash_at is None else crash_at)
                if crash_at is not None:
                    world.recover()
                world.check()
            for _ in range(len(tasks) * 4):
                world.step("succeeded", 0)
            world.write()
            assert world.schedule.finished == len(tasks)
            world.directory.close_round(round, world.schedule.summary())
            summarised = json.loads(world.core.status('{"workspace":"w"}', BATCH))
            assert (summarised, summarised["state"]) == (world.check(), "finished")
            world.directory.open_round(round + 1, {}, "1")
            world.recover()


@pytest.mark.parametrize(
    "links",
    [
        [{"name": "a"}, {}, {"name": "a"}],
        [{"name": "1"}, {}],
        [{}, {"name": "0"}],
        [{"depends_on": ["nobody"]}],
        [{"depends_on": ["01"]}, {}],
        [{"name": "a"}, {"depends_on": ["0"]}],
        [{}, {"name": "a", "depends_on": ["a"]}],
    ],
)
def test_a_bad_plan_is_refused_in_the_words_of_the_core(sup, links):
    tasks = [{"argv": ["true"], **each} for each in links]
    with pytest.raises(runward.InvalidArgumentError) as theirs:
        sup.start_batch(tasks)
    with pytest.raises(runward.InvalidArgumentError) as ours:
        plan.check(tasks)
    assert str(ours.value) == str(theirs.value)
