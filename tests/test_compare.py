"""pool.compare. A task that looks at its worker's index stands in for devices that disagree."""

import dataclasses
import types
from functools import partial

import numpy as np
import pytest

import gpupool

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@dataclasses.dataclass
class Fit:
    slope: float
    residuals: np.ndarray


def differences(pool, usual, odd, **tolerances):
    """The findings when worker 1 gives `odd`, and the others `usual`."""
    report = pool.compare(lambda: odd if gpupool.current().index == 1 else usual, **tolerances)
    assert report.ok == (not report.findings)
    assert all(str(finding).split("\n")[0] in str(report) for finding in report.findings)
    return report.findings


def test_every_kind_of_task_agrees(every):
    source = """kernel void k(global const float *x, global float *y, float a) {
        y[get_global_id(0)] = a * exp(x[get_global_id(0)]);
    }"""
    tasks = [
        gpupool.Kernel(source),
        gpupool.fuse(lambda x, a: a * np.exp(x)),
        gpupool.on_device(lambda x, a: x * a),
        lambda x, a: {"y": x * a},
    ]
    for task in tasks:
        assert every.compare(task, X, a=2.0).ok
        assert every.compare(partial(task, a=2.0), every.asarray(X)).ok


def test_a_kernel_that_depends_on_its_build_and_its_mended_twin(cpu):
    source = "kernel void k(global const float *x, global float *y) {{ y[get_global_id(0)] = {}; }}"
    options = iter(["-DN=1", "-DN=2"])
    with gpupool.Pool([cpu, cpu], build_options=lambda device: next(options)) as pool:
        (finding,) = pool.compare(gpupool.Kernel(source.format("N")), X).findings
        assert (finding.count, finding.absolute) == (12, 1)
        assert pool.compare(gpupool.Kernel(source.format("N > 0")), X).ok


def test_it_says_where_and_by_how_much(every):
    odd = X.copy()
    odd[0, 1] += 0.25
    odd[2, 0] += 0.5
    (finding,) = differences(every, {"a": (1, X)}, {"a": (1, odd)})
    assert (finding.path, finding.count, finding.index) == ("result['a'][1]", 2, (2, 0))
    assert (finding.absolute, finding.relative) == (0.5, 0.25)
    assert (finding.reference, finding.device) == tuple(w.device for w in every.workers[:2])
    assert "2 of 12 elements" in str(finding) and "[2, 0], is 8.5, not 8.0" in str(finding)
    assert not differences(every, X, odd, atol=0.5)
    assert not differences(every, X, odd, rtol=0.25)


def structured(b):
    return np.array([(1, b)], [("a", "i4"), ("b", "f8")])


@pytest.mark.parametrize(
    ("usual", "odd", "path", "words"),
    [
        (X, X.T, "result", "is ndarray float32[4, 3], not ndarray float32[3, 4]"),
        (X, X.astype(float), "result", "float64"),
        (np.array([1.0, 2]), np.array([9, np.nan]), "result", "[1], is nan"),
        (np.array([np.inf]), np.array([-np.inf]), "result", "is -inf, not inf"),
        (np.array([2**63 + 1], "u8"), np.array([2**63], "u8"), "result", "by up to 1 "),
        (np.array([-128], "i1"), np.array([127], "i1"), "result", "by up to 255 "),
        (np.array([1j]), np.array([3j]), "result", "by up to 2 "),
        (np.array([True]), np.array([False]), "result", "is False, not True"),
        (np.array(["NaT"], "M8[s]"), np.array([0], "M8[s]"), "result", "not NaT"),
        (structured(1), structured(2), "result['b']", "is 2.0, not 1.0"),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 0]), "result.mask", "[1]"),
        (np.array([None, "a"]), np.array([None, "b"]), "result[1]", "is 'b', not 'a'"),
        (Fit(1.0, X), Fit(1.5, X), "result.slope", "is 1.5, not 1.0"),
        (types.SimpleNamespace(x=X), types.SimpleNamespace(x=-X), "result.x", "11 of 12"),
        ([1, 2], [1], "result", "a list of 1, not a list of 2"),
        ({"a": 1}, {}, "result['a']", "is missing"),
        (10**30, 10**30 + 1, "result", "1000000000000000000000000000001"),
        (None, 0, "result", "is int, not NoneType"),
    ],
)
def test_kinds_of_result(every, usual, odd, path, words):
    (finding,) = differences(every, usual, odd)
    assert finding.path == path and words in finding.message
    assert not differences(every, usual, usual) and not differences(every, odd, odd)


def test_what_lies_under_a_mask_does_not_count(every):
    assert not differences(every, *(np.ma.array([1, n], mask=[0, 1]) for n in (2, 3)))


def test_an_error_on_one_device_is_a_finding_and_on_all_is_raised(every):
    (finding,) = every.compare(lambda: 0 // gpupool.current().index).findings
    assert "ZeroDivisionError" in finding.message and finding.device == every.workers[0].device
    with pytest.raises(ZeroDivisionError):
        every.compare(lambda: 1 / 0)


def test_each_device_gets_the_same_shared_input(every):
    def bump(x):
        x += 1
        return x.sum()

    shared = every.zeros(4)
    assert every.compare(bump, shared).ok and not shared.any()


def test_one_device_cannot_be_compared(cpu):
    with gpupool.Pool([cpu], workers_per_device=2) as pool:
        with pytest.raises(gpupool.NoDeviceError, match="needs two devices"):
            pool.compare(len, X)
        with pytest.raises(ValueError, match="rtol"):
            pool.compare(len, X, rtol=-1)
