"""For a new process: imports the layer in odd modes, then trains with every private part gone."""

import sys

import pytest
import torch

from tests.ops.runtime.changed_torch import remove

if __name__ == "__main__":
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        from leanseg.ops.runtime.torch_private import BROKEN, PARTS
    assert not BROKEN
    assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
    assert torch.equal(state, torch.get_rng_state())

    import torch._dynamo  # which needs the parts itself

    for name in [name for name in sys.modules if name.startswith("leanseg.ops")]:
        if not name.endswith(".lookup"):  # `remove` changes this one
            del sys.modules[name]
    with pytest.MonkeyPatch.context() as patch:
        for path in PARTS:
            remove(patch, path)
        import leanseg.ops  # noqa: F401

    from leanseg.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
