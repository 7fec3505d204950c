"""Each message gives the fact, the user's line and the fix."""

import concurrent.futures

import pytest
from support import TRAINED, batch, next_line, square

import tch_flops
from tch_flops import Meter, UsageError, count, scope


def generator():
    yield


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda: count([square()]),
            "the model at HERE is a `list`; give a `torch.nn.Module`, or no model to have each outermost module under "
            "its class name",
        ),
        (
            lambda: count().report,
            "HERE reads the report of a count that has not started; read it after the `with` block",
        ),
        (lambda: count(causal="yes").__enter__(), '`causal` is "yes"; give one of "full", "unmasked"'),
        (lambda: count(causal=True).__enter__(), '`causal` is "True"; give one of "full", "unmasked"'),
        (lambda: scope(generator), 'the scope at HERE has no name; write `scope("name")`'),
        (
            lambda: scope("a")(generator),
            "the scope at HERE decorates a class, a generator or a coroutine, whose work runs after the call has "
            "returned; put `with scope('a'):` around the work itself",
        ),
        (lambda: tch_flops.add_flops("a", -1), "HERE adds -1 FLOPs; give a number from 0 to 2**128"),
        (lambda: Meter(peak=1e12), 'the peak at HERE names no dtype; give one such as `{"bf16": 1000000000000.0}`'),
        (lambda: Meter(rank=1), "the meter at HERE got only one of `rank` and `world_size`; give both"),
        (lambda: Meter(every=0), "`every` at HERE is 0; give a whole number, 1 or more"),
        (lambda: Meter(device="gpu"), """`device` at HERE is 'gpu'; give one such as "cuda:0" or "cpu\""""),
        (lambda: Meter(every=2, only=1), "a meter got both `every` and `only`; give one of them"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(misuse, message):
    with pytest.raises(UsageError) as raised:
        misuse()
    assert str(raised.value) == message.replace("HERE", f"{__file__}:{misuse.__code__.co_firstlineno}")


def test_a_running_counter_has_no_report_and_cannot_be_entered_or_left_elsewhere():
    at = next_line()
    with count() as counter:
        with pytest.raises(UsageError, match=rf"that is still running \(from {at}\); read it after"):
            print(counter.report)
        with pytest.raises(UsageError, match=rf"enters a counter that is running \(from {at}\); call `count` again"):
            counter.__enter__()
        with concurrent.futures.ThreadPoolExecutor() as threads, pytest.raises(UsageError, match="on one thread"):
            threads.submit(counter.__exit__, None, None, None).result()
        square()(batch()).sum().backward()
    assert counter.report.total == TRAINED


def test_scopes_that_close_out_of_order_are_an_error_that_keeps_the_report():
    outer, inner = scope("outer"), scope("inner")
    with pytest.raises(tch_flops.ScopeOrderError) as raised, count():
        outer_at = next_line()
        outer.__enter__()
        inner_at = next_line()
        inner.__enter__()
        square()(batch()).sum().backward()
        outer.__exit__()
        inner.__exit__()
    assert str(raised.value) == (
        f"scope `outer` ({outer_at}) closed while `inner` ({inner_at}) was still open, so later work may be in the "
        "wrong row; close scopes in reverse order, and do not hold one across `yield` or `await`"
    )
    assert raised.value.report.total == TRAINED


def test_every_exception_derives_from_error():
    exceptions = [getattr(tch_flops, name) for name in tch_flops.__all__ if name.endswith("Error")]
    assert len(exceptions) > 10 and all(issubclass(exception, tch_flops.Error) for exception in exceptions)
