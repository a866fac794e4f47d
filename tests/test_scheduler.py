"""The scheduler against a simulated world: any order of events, and then particular races."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpupool.coordinator.area import Area
from gpupool.coordinator.model import (
    Deliver,
    Discard,
    Fail,
    Home,
    Job,
    Loss,
    Release,
    Replace,
    Row,
    Send,
    Stage,
)
from gpupool.coordinator.scheduler import Scheduler
from gpupool.coordinator.worker import State, Worker
from gpupool.errors import NoDeviceError, PoolClosedError
from gpupool.transport.messages import Answer, Kind

KIB, MIB = 1 << 10, 1 << 20
AREA = MIB
SECONDS = {"a": 1e-5, "b": 3e-5}  # for a row, by model


class FakeTask:
    def __init__(self, kind):
        self.kind, self.paces = kind, {}


class World:
    """Plays the event loop and the workers, and keeps its own account of what they may touch."""

    def __init__(self, models="aa", memory=64 * MIB, depth=3, max_tasks=None):
        self.workers = [Worker(i, i, m, m == "a", Area(AREA)) for i, m in enumerate(models)]
        self.scheduler = Scheduler(self.workers, memory, depth, max_tasks)
        self.now = 0.0
        self.rows = []
        self.endings = {}  # by row: "delivered", "discarded", or why it failed
        self.runs = Counter()  # by row: how often it may have run
        self.blamed = Counter()
        self.live = []  # chunks, from Stage to Release
        self.staging = []
        self.queues = [[] for _ in models]  # what each worker has been sent
        self.deliveries = []
        self.kept = []
        self.replaced = {}  # causes, by worker
        for worker in self.workers:
            self.ready(worker.index)

    def job(self, kind=Kind.PLAIN, retries=1, workers=None, **terms):
        workers = frozenset(workers or range(len(self.workers)))
        return Job(FakeTask(kind), None, workers, retries, None, **terms)

    def tell(self, event, *args):
        event(*args)
        while actions := self.scheduler.plan(self.now):
            for action in actions:
                self.perform(action)

    def perform(self, action):
        match action:
            case Stage(chunk):
                assert self.workers[chunk.worker].state is not State.RETIRED
                assert chunk.worker in chunk.job.workers
                self.live.append(chunk)
                self.staging.append(chunk)
            case Send(chunk):
                assert self.workers[chunk.worker].state is State.READY
                assert chunk not in self.staging
                self.queues[chunk.worker].append(chunk)
            case Deliver(chunk, rows):
                self.deliveries.append(chunk)
                for row in filter(None, rows):
                    self.end(row, "delivered")
            case Fail(row, why):
                self.end(row, why)
            case Discard(row):
                self.end(row, "discarded")
            case Release(chunk):
                assert chunk not in self.staging + self.deliveries + self.queues[chunk.worker]
                self.live.remove(chunk)
            case Replace(worker, cause):
                self.replaced[worker] = cause

    def end(self, row, how):
        assert row not in self.endings
        self.endings[row] = how

    def add(self, job, count=1, nbytes=100):
        rows = [Row(job, None, nbytes, len(self.rows) + n) for n in range(count)]
        self.rows += rows
        self.tell(self.scheduler.rows_added, rows)
        return rows

    def lend(self, job, under_way):
        """A lease begins and ends, perhaps with a row that the scheduler has yet to hear of."""
        if not (terms := self.scheduler.lend(16 * KIB)):
            return
        row = Row(job, None, 100)
        if under_way and (chunk := self.scheduler.lone_chunk(terms[0], row, *terms[1:])):
            self.rows.append(row)
            self.live.append(chunk)
            self.queues[chunk.worker].append(chunk)
            self.tell(self.scheduler.chunk_adopted, chunk, self.now)
        else:
            self.tell(self.scheduler.inputs_freed, terms[0], self.scheduler.lease_ended(*terms))

    def stage(self, chunk, rejected=()):
        self.staging.remove(chunk)
        self.tell(self.scheduler.chunk_staged, chunk, dict.fromkeys(rejected, ValueError()))

    def stage_all(self):
        while self.staging:
            self.stage(self.staging[0])

    def answer(self, chunk, answered=None, limit=None, starved=False, kept=False, slowness=1):
        limit = len(chunk.rows) if limit is None else limit
        answered = limit if answered is None else answered
        self.runs.update(chunk.rows[chunk.answered : answered])
        if answered == limit:
            self.queues[chunk.worker].remove(chunk)
            self.kept += [chunk] * kept
        each = SECONDS[self.workers[chunk.worker].model] * slowness
        seconds = each * (answered - chunk.answered)
        answer = Answer(chunk.id, answered, limit, [], {}, seconds, 100, [], starved, kept)
        self.tell(self.scheduler.chunk_answered, chunk, answer, [], self.now)

    def deliver(self, chunk):
        self.deliveries.remove(chunk)
        self.tell(self.scheduler.chunk_delivered, chunk)

    def free(self, chunk):
        self.kept.remove(chunk)
        self.tell(self.scheduler.inputs_freed, chunk.worker, chunk.id)

    def cancel(self, rows, abort=False):
        self.tell(self.scheduler.rows_cancelled, rows, abort, self.now)

    def tick(self, seconds):
        self.now += seconds
        self.tell(self.scheduler.ticked, self.now)

    def lose(self, index, begun=1, row=-1):
        """The worker goes, having begun this many of its chunks; `row` was alone in flight."""
        chunks, self.queues[index] = self.queues[index][:begun], []
        self.kept = [chunk for chunk in self.kept if chunk.worker != index]
        self.runs.update(row for chunk in chunks for row in chunk.rows[chunk.answered :])
        if chunks and row >= 0:
            self.blamed[chunks[-1].rows[row]] += 1
        cause = self.replaced.pop(index, "crash")
        loss = Loss(cause, "went", begun=chunks[-1].id if chunks else 0, row=row, idle=not chunks)
        self.tell(self.scheduler.worker_lost, index, loss)

    def ready(self, index):
        self.tell(self.scheduler.worker_ready, index)

    def retire(self, index):
        self.tell(self.scheduler.worker_retired, index, "is retired")

    def outrun(self, job):
        """The first worker races through a job, which leaves the others as stragglers."""
        self.add(job, 40)
        self.stage_all()
        while self.queues[0]:
            self.answer(self.queues[0][0])
            self.stage_all()
        self.tick(0.06)
        self.stage_all()

    def having(self, *states):
        return [worker.index for worker in self.workers if worker.state in states]

    def settle(self):
        """Let everything go well from here on."""
        while True:
            self.check()
            if self.staging:
                self.stage(self.staging[0])
            elif self.deliveries:
                self.deliver(self.deliveries[0])
            elif doomed := self.having(State.DOOMED):
                self.lose(doomed[0], begun=0)
            elif starting := self.having(State.STARTING):
                self.ready(starting[0])
            elif any(self.queues):
                self.answer(next(filter(None, self.queues))[0])
            else:
                break
        assert set(self.endings) == set(self.rows)
        assert (self.live, self.scheduler.held) == ([], 0)
        while self.kept:
            self.free(self.kept[0])
        assert all(worker.area.gaps == [(0, worker.area.size)] for worker in self.workers)

    def check(self):
        assert self.scheduler.unfinished == len(self.rows) - len(self.endings)

        held = sum(chunk.inputs.size + chunk.results.size for chunk in self.live)
        assert held == self.scheduler.held
        assert held <= self.scheduler.memory or len(self.live) == 1

        sent = [chunk for queue in self.queues for chunk in queue]
        regions = [chunk.inputs for chunk in {*self.staging, *sent, *self.kept}]
        regions += [chunk.results for chunk in {*sent, *self.deliveries}]
        assert all(chunk.results.area is chunk.inputs.area for chunk in sent)
        for a, b in itertools.combinations([region for region in regions if region.area], 2):
            apart = a.start + a.size <= b.start or b.start + b.size <= a.start
            assert a.area is not b.area or apart

        for queue in self.queues:
            assert len(queue) <= 1 or not any(chunk.careful for chunk in queue)
            assert all(len(chunk.rows) == 1 for chunk in queue if chunk.careful)

        for row in self.rows:
            job, ending = row.job, self.endings.get(row)
            assert self.runs[row] <= 1 or not job.once
            assert ending != "discarded" or row.unwanted
            if not (job.once or job.home):
                assert row.attempts <= min(self.blamed[row], job.retries + 1)
                assert not isinstance(ending, Loss) or row.attempts == job.retries + 1


class AnyOrder(RuleBasedStateMachine):
    world = None

    @initialize(
        models=st.sampled_from(["a", "aa", "ab", "aab"]),
        memory=st.sampled_from([64 * MIB, MIB, 200 * KIB]),
        depth=st.integers(1, 4),
        max_tasks=st.sampled_from([None, None, 1, 5]),
        timed=st.booleans(),
    )
    def start(self, timed, **settings):
        world = self.world = World(**settings)
        self.jobs = [
            world.job(Kind.KERNEL),
            world.job(retries=0, chunksize=3),
            world.job(workers=[0]),
            world.job(once=True),
            world.job(Kind.ACTOR, home=Home()),
        ]
        if timed:  # so that rows are batched, pipelined and backed up from the first step
            for job in self.jobs[:3]:
                world.add(job, 4)
                world.settle()
            world.outrun(self.jobs[0])

    @rule(
        job=st.integers(0, 4),
        count=st.integers(1, 12),
        nbytes=st.sampled_from([0, 100, 100 * KIB, 300 * KIB, 2 * MIB]),
        staged=st.booleans(),
    )
    def add(self, job, count, nbytes, staged):
        self.world.add(self.jobs[job], count, nbytes)
        if staged:
            self.world.stage_all()

    @rule(job=st.integers(0, 2), under_way=st.booleans())
    def lend(self, job, under_way):
        self.world.settle()
        self.world.lend(self.jobs[job], under_way)

    @precondition(lambda self: self.world.staging)
    @rule(data=st.data(), rejected=st.integers(-4, 2))
    def stage(self, data, rejected):
        chunk = pick(data, self.world.staging)
        self.world.stage(chunk, chunk.rows[: max(rejected, 0)])

    def answering(self):
        queues = [self.world.queues[index] for index in self.world.having(State.READY)]
        return list(filter(None, queues))

    @precondition(answering)
    @rule(data=st.data(), kept=st.booleans(), slowness=st.sampled_from([1, 100, 10**5]))
    def finish(self, data, kept, slowness):
        self.world.answer(pick(data, self.answering())[0], kept=kept, slowness=slowness)

    @precondition(answering)
    @rule(data=st.data(), starved=st.booleans())
    def hand_back(self, data, starved):
        queue = pick(data, self.answering())
        chunk = pick(data, queue)
        last = len(chunk.rows) - 1
        limit = data.draw(st.integers(chunk.answered, last)) if chunk is queue[0] else 0
        answered = data.draw(st.integers(chunk.answered, limit))
        if chunk.job.home:
            self.world.answer(chunk, answered)
        else:
            self.world.answer(chunk, answered, limit, starved and answered == limit)

    @precondition(lambda self: self.world.deliveries)
    @rule(data=st.data())
    def deliver(self, data):
        self.world.deliver(pick(data, self.world.deliveries))

    @precondition(lambda self: self.world.kept)
    @rule(data=st.data())
    def free(self, data):
        self.world.free(pick(data, self.world.kept))

    @precondition(lambda self: self.world.rows)
    @rule(data=st.data(), abort=st.booleans())
    def cancel(self, data, abort):
        self.world.cancel([pick(data, self.world.rows[::-1])], abort)

    @rule(seconds=st.sampled_from([0.002, 0.06, 5]))
    def tick(self, seconds):
        self.world.tick(seconds)

    @precondition(lambda self: self.world.having(State.READY))
    @rule(data=st.data())
    def doom(self, data):
        world = self.world
        world.tell(world.scheduler.worker_doomed, pick(data, world.having(State.READY)))

    @precondition(lambda self: self.world.having(State.READY, State.DOOMED))
    @rule(data=st.data(), begun=st.sampled_from([1, 1, 0, 3]))
    def lose(self, data, begun):
        index = pick(data, self.world.having(State.READY, State.DOOMED))
        chunks, row = self.world.queues[index][:begun], -1
        if len(chunks) == 1:
            row = pick(data, [*range(chunks[0].answered, len(chunks[0].rows)), -1])
        self.world.lose(index, begun, row)

    @precondition(lambda self: self.world.having(State.STARTING))
    @rule(data=st.data(), fails=st.sampled_from([False, False, False, True]))
    def restart(self, data, fails):
        index = pick(data, self.world.having(State.STARTING))
        self.world.retire(index) if fails else self.world.ready(index)

    @invariant()
    def holds(self):
        self.world.check()

    def teardown(self):
        if self.world:
            self.world.settle()


def pick(data, items):
    return items[data.draw(st.integers(0, len(items) - 1))]


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=200, stateful_step_count=50)


def test_a_gpu_and_a_faster_cpu_do_not_leave_a_row_to_each_other():
    world = World("ab")
    job = world.job(Kind.KERNEL)
    for worker, seconds in [(0, 9e-6), (1, 1e-6)] * 2:
        job.timed(worker, 1, 100 * KIB, seconds, 100)
    world.add(job, 1, 100 * KIB)
    assert [chunk.worker for chunk in world.staging] == [0]


def timed_job(world, **terms):
    """A job that every worker knows to be quick, so that its rows travel together."""
    job = world.job(**terms)
    world.add(job, len(world.workers))
    world.settle()
    return job


def test_a_worker_dies_while_its_chunk_is_still_being_copied():
    world = World("a")
    (row,) = world.add(world.job(retries=0))
    (first,) = world.staging
    world.lose(0)
    world.ready(0)
    assert world.staging[-1].inputs.area is not first.inputs.area
    world.settle()
    assert world.endings[row] == "delivered"


def test_a_worker_dies_while_its_results_are_still_being_copied():
    world = World("a")
    job = world.job()
    world.add(job, 2)
    world.stage_all()
    world.answer(first := world.queues[0][0])
    world.lose(0, begun=0)
    world.ready(0)
    assert first in world.live
    world.settle()
    assert set(world.endings.values()) == {"delivered"}


def test_with_several_rows_in_flight_none_is_charged_and_each_reruns_alone():
    world = World("a")
    rows = world.add(timed_job(world, retries=0), 5)
    world.stage_all()
    assert world.queues[0][0].rows == rows
    world.lose(0)
    world.ready(0)
    for row in rows:
        world.stage_all()
        (chunk,) = world.queues[0]
        assert (chunk.rows, chunk.careful, row.attempts) == ([row], True, 0)
        world.answer(chunk)


def test_a_charged_row_waits_for_the_other_device():
    world = World("aa")
    world.add(world.job(workers=[1]))
    (row,) = world.add(world.job())
    world.stage_all()
    world.lose(0, row=0)
    world.ready(0)
    assert world.staging == []
    world.answer(world.queues[1][0])
    assert row.chunk.worker == 1


def test_the_device_that_a_retry_waits_for_is_retired():
    world = World("aa")
    world.lose(1)
    (row,) = world.add(world.job())
    world.stage_all()
    world.lose(0, row=0)
    world.retire(1)
    world.settle()
    assert world.endings[row] == "delivered"


def test_the_last_device_is_retired_with_rows_waiting():
    world = World("a")
    world.add(world.job(), 3)
    world.lose(0)
    world.retire(0)
    world.add(world.job())
    world.settle()
    assert [type(why) for why in world.endings.values()] == [NoDeviceError] * 4


@pytest.mark.parametrize("ending", ["answers first", "answers last", "dies"])
def test_a_straggler_whose_rows_were_backed_up(ending):
    world = World("ab")
    world.outrun(timed_job(world, kind=Kind.KERNEL, retries=0))
    assert set(world.queues[0][0].rows) & set(world.queues[1][0].rows)
    if ending == "dies":
        world.lose(1, row=0)
    else:
        world.answer(world.queues[ending == "answers first"][0])
    world.settle()
    assert set(world.endings.values()) == {"delivered"}


def test_an_answer_arrives_within_the_grace_of_an_abort():
    world = World("a")
    first, _ = world.add(world.job(), 2)
    world.stage_all()
    world.cancel([first], abort=True)
    world.answer(world.queues[0][0])
    world.stage_all()
    world.tick(5)
    assert world.replaced == {}


def test_an_abort_charges_no_neighbour():
    world = World("a")
    rows = world.add(timed_job(world, retries=0), 3)
    world.stage_all()
    world.cancel([rows[1]], abort=True)
    world.tick(5)
    assert world.replaced == {0: "abort"}
    world.lose(0, row=0)
    world.settle()
    assert [world.endings[row] for row in rows] == ["delivered", "discarded", "delivered"]


def test_a_row_that_must_not_run_twice_is_run_again_only_if_it_had_not_begun():
    world = World("a")
    (row,) = world.add(world.job(once=True))
    world.stage_all()
    world.lose(0, begun=0)
    world.ready(0)
    world.stage_all()
    assert row not in world.endings
    world.lose(0, row=0)
    assert isinstance(world.endings[row], Loss)


def test_a_row_is_cancelled_that_ctrl_c_kept_from_being_added():
    world = World("a")
    world.cancel([Row(world.job(), None, 100)], abort=True)
    assert world.scheduler.unfinished == 0


def test_stopping_ends_every_row_wherever_it_is():
    world = World("aa")
    world.add(world.job(), 5)
    world.stage(world.staging[0])
    for action in world.scheduler.stopped(PoolClosedError, "stopped"):
        world.perform(action)
    assert [type(world.endings[row]) for row in world.rows] == [PoolClosedError] * 5


@pytest.mark.parametrize(("slowness", "counts"), [(1, [[1], [8]]), (100, [[1, 1], [1, 7]])])
def test_snapshots_that_come_one_by_one_gather_while_the_worker_is_busy(slowness, counts):
    world = World("a", depth=12)
    world.workers[0].area = Area(64 * MIB)
    job = world.job()
    for _ in range(2):  # so that its pace is known
        job.timed(0, 1, 100 * KIB, slowness * 2e-5, 100)
    for _ in range(9):
        world.tell(world.scheduler.rows_added, [Row(job, None, 100 * KIB, held=100 * KIB)])
        world.stage_all()
    assert [chunk.count for chunk in world.queues[0]] == counts[0]
    world.answer(world.queues[0][0])
    world.stage_all()
    assert [chunk.count for chunk in world.queues[0]] == counts[1]
