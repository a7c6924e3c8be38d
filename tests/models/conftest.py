import pytest

from leanseg.models.layers import Conv, Norms


@pytest.fixture
def thin_layers(monkeypatch):
    """Every network at about a sixteenth of its width."""

    def thin(width):
        return width if width % 64 else width // 16 + 4  # never a multiple of 64 again

    def conv(self, inputs, outputs, size, groups=1, **options):
        make_conv(self, thin(inputs), thin(outputs), size, groups=min(groups, 4), **options)

    make_conv, make_norm = Conv.__init__, Norms.__call__
    monkeypatch.setattr(Conv, "__init__", conv)
    monkeypatch.setattr(Norms, "__call__", lambda self, c, **kw: make_norm(self, thin(c), **kw))
