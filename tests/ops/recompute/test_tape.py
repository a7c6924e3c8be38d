"""The tape on a chain of sines, each of which saves its input."""

import weakref

import pytest
import torch

from leanseg.ops.recompute.tape import ALWAYS, NEVER, Tape


def chain(x, hold_from):
    """The loss, the positions whose recipes have run, and weak references to the outputs."""
    tape, calls, storages = Tape(x.device), [], []
    with tape.recording():
        for tape.position, moment in enumerate(hold_from):
            source, x = x, x.sin()

            def recipe(source, position=tape.position):
                calls.append(position)
                return source.sin()

            tape.release(x, recipe, source, hold_from=moment)
            storages.append(weakref.ref(x.untyped_storage()))
    return x.sum(), calls, storages


@pytest.mark.parametrize(
    ("hold_from", "rebuilt"),
    [
        ([ALWAYS] * 4, []),
        ([3, 3, 3, ALWAYS], [0, 1, 2]),
        ([1, ALWAYS, 3, ALWAYS], [2, 0]),
        ([1, 3, 3, ALWAYS], [0, 1, 2, 0]),
        ([NEVER] * 4, [0, 1, 2, 0, 1, 0]),
    ],
)
def test_what_is_dropped_and_how_often_it_is_rebuilt(hold_from, rebuilt):
    x = torch.randn(5, requires_grad=True)
    loss, calls, storages = chain(x, hold_from)
    assert [s() is not None for s in storages[:3]] == [at == ALWAYS for at in hold_from[:3]]
    (got,) = torch.autograd.grad(loss, x)
    assert torch.equal(got, torch.autograd.grad(x.sin().sin().sin().sin().sum(), x)[0])
    assert calls == rebuilt


def test_a_changed_source_is_an_error():
    x = torch.randn(5, requires_grad=True) * 1
    loss, _, _ = chain(x, [NEVER, NEVER])
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an in-place operation"):
        loss.backward()


def test_a_tensor_changed_after_its_release_is_not_taken_for_the_old_one():
    x, tape = torch.randn(5, requires_grad=True), Tape(torch.device("cpu"))
    with tape.recording():
        y = x * 2
        tape.release(y, lambda x: x * 2, x, hold_from=NEVER)
        loss = y.add_(1).sin().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], 2 * (2 * x + 1).cos())
