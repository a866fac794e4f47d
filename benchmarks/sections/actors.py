"""Calls queued on one actor."""

from benchmarks import names, plain, tasks
from benchmarks.bench import each
from benchmarks.jobs import require
from benchmarks.sections.latency import spin_job


def actors(bench):
    """Steps of 1 ms against the same loop in process, and calls that do nothing."""
    _steps(bench)
    _empty_calls(bench)


def _steps(bench):
    steps = bench.jobs.count(500)
    job, rounds = spin_job(bench, names.STEPS, 1, 1e-3, launches=steps)
    actor = bench.pool.actor(tasks.Stepper, rounds)
    local = tasks.Stepper(rounds, plain.lane(bench.place))

    def simulate(stepper, x):
        stepper.load(x)
        for _ in range(steps):
            stepper.step()
        return stepper.read()

    runs = {
        "gpupool actor": each(lambda x: simulate(actor, x).result()),
        names.PLAIN: each(lambda x: simulate(local, x)),
    }
    bench.race(job, runs, passes=3, tasks=steps)
    bench.pool.release(actor)


def _empty_calls(bench):
    calls = bench.jobs.count(10_000)
    actor = bench.pool.actor(tasks.Counter)

    def call(_):
        futures = [actor.next() for _ in range(calls)]
        return [future.result() for future in futures]

    def in_order(_, counts):
        require(counts == list(range(counts[0], counts[0] + calls)), "calls ran out of order")

    job = bench.jobs.of(names.EMPTY_CALLS, []).but(check=in_order)
    bench.time(job, "gpupool actor", call, passes=3, tasks=calls)
    bench.pool.release(actor)
