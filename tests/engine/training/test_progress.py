from types import SimpleNamespace

from leanseg.engine.training import progress
from leanseg.engine.training.world import World


def test_a_log_gets_a_line_now_and_then_and_the_slow_first_step_is_no_guide(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    bar = progress.ProgressBar("run", 0, 20, World())
    for done in range(1, 21):
        clock.now += 100 if done == 1 else 2
        bar.show(done, "loss 0.500, 4.0 images/s")
    assert capsys.readouterr().out.splitlines() == [
        "run 2/20: loss 0.500, 4.0 images/s, 00:36 left",
        "run 17/20: loss 0.500, 4.0 images/s, 00:06 left",
        "run 20/20: loss 0.500, 4.0 images/s",
    ]
