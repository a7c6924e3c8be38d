"""How the layer's Triton programs divide a tensor, and how they load, store and sum a tile.

A tensor is outer × channels × inner. A program takes one block of channels, and every n-th tile
of that block. A tile has three axes, of which the last is contiguous in memory:

    channels_last   1 × rows × channels        a row is one pixel
    planes (NCHW)   channels × rows × vector   a row is one aligned vector inside a plane

A plane of odd size starts and ends inside a vector. Its bulk is then the number of whole vectors
that fit wherever it starts. Programs of their own take the edges before and after the bulk, one
element at a time. No element belongs to two programs, so nothing needs an atomic.
"""

from typing import Any, NamedTuple

import triton.language as tl

from leanseg.ops.runtime.triton_launch import inline


class Tile(NamedTuple):
    """All that a kernel is compiled for, besides dtypes. Nothing here depends on the crop."""

    planes: bool
    channels: int
    rows: int
    vector: int  # elements in 16 bytes, or 1 where addresses do not allow that
    depth: int  # vectors that a thread loads at once
    edge_rows: int  # 0 where there can be no edges
    interpreted: bool


@inline
def find_work(
    channels: tl.tensor, parts: tl.tensor, TILE: tl.constexpr, REVERSE: tl.constexpr
) -> Any:
    """This program's part and first channel. Neighbouring programs read neighbouring memory."""
    program = tl.program_id(0)
    if REVERSE:
        program = tl.num_programs(0) - 1 - program
    if TILE.planes:
        part, block = program % parts, program // parts
    else:
        blocks = (channels + TILE.channels - 1) // TILE.channels
        part, block = program // blocks, program % blocks
    return part, block * TILE.channels


@inline
def bulk_vectors(inner: tl.tensor, TILE: tl.constexpr) -> Any:
    slack = tl.where(inner % TILE.vector == 0, 0, TILE.vector - 1)
    return tl.maximum(inner.to(tl.int64) - slack, 0) // TILE.vector


@inline
def share(
    part: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    bulk_parts: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """The range (start, stop, step) of a part's bulk or edge tiles. One of the two is empty."""
    if EDGE:
        tiles = (outer.to(tl.int64) * 2 + TILE.edge_rows - 1) // TILE.edge_rows
        start, step = tl.where(part >= bulk_parts, part - bulk_parts, tiles), parts - bulk_parts
    else:
        rows = outer.to(tl.int64)
        if TILE.planes:
            rows *= bulk_vectors(inner, TILE)
        tiles = (rows + TILE.rows - 1) // TILE.rows
        start, step = tl.where(part < bulk_parts, part, tiles), bulk_parts
    return start, tiles, step


@inline
def spread(per_channel: tl.tensor, TILE: tl.constexpr) -> Any:
    """Shapes per-channel values to broadcast over a tile."""
    return per_channel[:, None, None] if TILE.planes else per_channel[None, None, :]


@inline
def locate(
    tile: tl.tensor,
    channel: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """A tile's 64-bit offsets, its mask, and its values per channel.

    What needs 64 bits is done once per tile where it can be: the instructions must keep up with
    the memory.
    """
    VECTOR: tl.constexpr = TILE.vector
    ROWS: tl.constexpr = TILE.edge_rows if EDGE else TILE.rows
    channel = spread(channel, TILE)
    row, lane = tl.arange(0, ROWS)[None, :, None], tl.arange(0, VECTOR)[None, None, :]
    if not TILE.planes:
        width = channels // VECTOR * VECTOR  # equal to `channels`, but visibly a multiple
        offset = tile * ROWS * width + (row * width + channel)
        count = tl.minimum(outer - tile * ROWS, ROWS).to(tl.int32)
        mask = (row < count) & (channel < width)
    elif EDGE:  # two rows a plane hold its edges, end to end
        bulk = bulk_vectors(inner, TILE) * VECTOR
        index, position = tile * (ROWS // 2) + (row >> 1), (row & 1) * VECTOR + lane
        start = (index * channels + channel) * inner
        offset = start + position + tl.where(position < (-start & (VECTOR - 1)), 0, bulk)
        count = (tl.minimum(outer - tile * (ROWS // 2), ROWS // 2) * (inner - bulk)).to(tl.int32)
        mask = (position < inner - bulk) & (index < outer) & (channel < channels)
    else:
        vectors = bulk_vectors(inner, TILE)
        first = tile * ROWS // vectors
        done = tile * ROWS - first * vectors
        # (done + row) // vectors in 32 bits: a plane longer than a tile ends once in it at most.
        period = tl.minimum(vectors, ROWS)
        phase = period - tl.minimum(vectors - done, period)
        ahead = ((phase.to(tl.uint32) + row.to(tl.uint32)) // period.to(tl.uint32)).to(tl.int64)
        start = (first * channels + channel) * inner + done * VECTOR + (VECTOR - 1)
        jump = inner.to(tl.int64) * channels - vectors * VECTOR
        offset = ((start + ahead * jump + row * VECTOR) & -VECTOR) + lane
        live = tl.minimum(outer * vectors - tile * ROWS, ROWS).to(tl.int32)
        count = live * VECTOR
        mask = (row < live) & (channel < channels)
    return offset, mask, count


@inline
def address(tensor: tl.tensor, offset: tl.tensor, TILE: tl.constexpr, EDGE: tl.constexpr) -> Any:
    pointer = tensor + offset
    if TILE.vector > 1 and not EDGE:  # the host has checked it; this is what allows 128 bits
        pointer = tl.multiple_of(pointer, [1, 1, 16])
    return pointer


@inline
def widen(stored: tl.tensor, TILE: tl.constexpr) -> Any:
    """Converts stored values to the statistics dtype."""
    if TILE.interpreted and stored.dtype == tl.bfloat16:  # its own conversion loses subnormals
        wide = (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float64:
        wide = stored
    else:
        wide = stored.to(tl.float32)
    return wide


@inline
def load(
    tensor: tl.tensor, offset: tl.tensor, mask: tl.tensor, TILE: tl.constexpr, EDGE: tl.constexpr
) -> Any:
    return tl.load(address(tensor, offset, TILE, EDGE), mask, other=0.0)


@inline
def after_loads(place: tl.tuple) -> Any:
    """Gives an always-true condition that keeps all of a tile's loads in flight at once.

    What uses the loads goes under it. Within straight code, the assembler saves registers by
    waiting for some loads before it issues the rest.
    """
    return place[2] > 0


@inline
def store(
    tensor: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    if TILE.interpreted and tensor.dtype.element_ty == tl.bfloat16:  # it would truncate
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        narrow = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = value.to(tensor.dtype.element_ty)
    tl.store(address(tensor, offset, TILE, EDGE), narrow, mask)


@inline
def lanes(value: tl.constexpr, dtype: tl.constexpr, TILE: tl.constexpr, EDGE: tl.constexpr) -> Any:
    """An accumulator of one vector per thread, so that a loop exchanges nothing between them."""
    ROWS: tl.constexpr = (TILE.edge_rows if EDGE else TILE.rows) // TILE.depth
    if TILE.planes:
        filled = tl.full((TILE.channels, ROWS, TILE.vector), value, dtype)
    else:
        filled = tl.full((1, ROWS, TILE.channels), value, dtype)
    return filled


@inline
def stack(tile: tl.tensor, TILE: tl.constexpr) -> Any:
    """Splits off, as axis 1, the rows that one thread holds. Reducing it leaves `lanes`."""
    ROWS: tl.constexpr = tile.shape[1] // TILE.depth
    return tl.reshape(tile, (tile.shape[0], TILE.depth, ROWS, tile.shape[2]))


@inline
def channel_sum(tile: tl.tensor, TILE: tl.constexpr) -> Any:
    return tl.sum(tl.sum(tile, 1), 1 if TILE.planes else 0)


@inline
def channel_min(tile: tl.tensor, TILE: tl.constexpr) -> Any:
    return tl.min(tl.min(tile, 1), 1 if TILE.planes else 0)
