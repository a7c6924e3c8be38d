"""What a batch may hold, and what one bad piece costs the others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from leanseg.engine.inference.batches import Piece, running_ahead
from leanseg.errors import UserError


@pytest.mark.parametrize(
    ("seen", "size", "most"),
    [((32, 32), (32, 32), 64), ((192, 256), (3000, 4000), 2), ((512, 512), (512, 512), 8)],
)
def test_a_batch_holds_few_files_and_few_large_images(seen, size, most):
    items = [(number, Piece(torch.empty(*seen, 0), size)) for number in range(500)]
    with ThreadPoolExecutor(1) as thread:
        results = running_ahead(lambda pieces: [len(pieces)] * len(pieces), items, 1 << 21, thread)
        assert max(result() for _, result in results) == most


def test_a_bad_piece_fails_alone():
    def run(pieces):
        if any(piece.pixels.all() for piece in pieces):
            raise UserError("not finite")
        return [piece.size for piece in pieces]

    items = [(bad, Piece(torch.full((2, 2, 1), bad), (2, 2))) for bad in (False, True, False)]
    with ThreadPoolExecutor(1) as thread:
        for bad, result in running_ahead(run, items, 100, thread):
            if bad:
                with pytest.raises(UserError):
                    result()
            else:
                assert result() == (2, 2)


def test_a_batch_that_runs_out_of_memory_is_made_piece_by_piece():
    def run(pieces):
        if pieces[1:]:
            raise torch.OutOfMemoryError
        return [int(pieces[0].pixels.sum())]

    items = [(n, Piece(torch.full((1, 1, 1), n), (1, 1))) for n in range(3)]
    with ThreadPoolExecutor(1) as thread:
        assert [result() for _, result in running_ahead(run, items, 100, thread)] == [0, 1, 2]
