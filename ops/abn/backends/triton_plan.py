"""Chooses a launch's tile and grid by formula: autotuning would rerun in-place kernels.

A kernel is compiled for a dtype, a layout, a class of channel counts, ELU or not, and the tensors
that it reads, but for no batch or crop size. Tensors move in 128-bit vectors, odd NCHW planes too.
Two cases move single elements, and are slower: a tensor that does not start on 16 bytes, and
channels_last pixels that are not a multiple of 16 bytes.
"""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2
from triton.runtime import driver

from leanseg.ops.abn.layout import Geometry
from leanseg.ops.kernels.abn.tiles import Tile
from leanseg.ops.runtime.triton_launch import INTERPRETED

WARPS, CHANNEL_WARPS = 4, 8  # of a program that reads a tensor, and of one that merges parts
THREADS, CHANNEL_THREADS = 32 * WARPS, 32 * CHANNEL_WARPS  # the same where a warp is 64 wide
# By the number of tensors that a kernel reads: the vectors that a thread loads from each, the
# programs that an SM holds at once, and the registers that this leaves a thread. Each choice has
# at least 32 KiB in flight on an SM.
_LOADS = {1: (4, 4, 128), 2: (2, 4, 128), 3: (2, 3, 168)}
PLANE_WAVES = 8  # planes have few partial sums, so they can afford short programs and a short tail
MAX_CHANNELS = 2**22  # offsets within a tile and within a channel table have 32 bits
ROW_BYTES = 256  # of a pixel, read by one channels_last program


class Machine(NamedTuple):
    multiprocessors: int
    interpreted: bool = False
    coarse: bool = False  # few large programs: the interpreter's time goes by their number

    @property
    def merge_block(self) -> tuple[int, int]:
        """Parts × channels that a per-channel kernel reads at once."""
        return (4, 512) if self.coarse else (128, 8)


class LaunchPlan(NamedTuple):
    programs: int
    parts: int  # programs for each block of channels
    sizes: tuple[int, int, int, int, int]  # the last five numbers that each tensor kernel takes
    tile: Tile
    registers: int


@cache
def machine_of(device: int) -> Machine:
    if INTERPRETED:
        return Machine(1, interpreted=True, coarse=True)
    return Machine(driver.active.utils.get_device_properties(device)["multiprocessor_count"])


def _tile(
    channels: int, inner: int, item_size: int, aligned: bool, depth: int, machine: Machine
) -> Tile:
    planes = inner > 1
    vector = 16 // item_size
    if not aligned or (not planes and channels % vector):
        vector, depth = 1, 2 * depth
    elements = THREADS * depth * vector
    if planes:
        block = min(next_power_of_2(channels), 128) if machine.coarse else 1
        edge_rows = 0 if vector == 1 else THREADS * depth // vector
        return Tile(True, block, elements // vector, vector, depth, edge_rows, machine.interpreted)
    block = 32
    while vector > 1 and block * item_size < ROW_BYTES and -channels % (2 * block) <= channels // 3:
        block *= 2
    if machine.coarse:
        block, elements = min(next_power_of_2(channels), 512), 2**15
    return Tile(False, block, elements // block, vector, depth, 0, machine.interpreted)


def plan(
    geometry: Geometry, item_size: int, aligned: bool, inputs: int, elu: bool, machine: Machine
) -> LaunchPlan:
    """Plans a kernel that reads `inputs` tensors. `aligned`: all of them start on 16 bytes."""
    outer, channels, inner = geometry
    if channels > MAX_CHANNELS:
        raise ValueError(
            f"{channels} channels are too many for the Triton kernels: set LEANSEG_BACKEND=torch"
        )
    if channels == 1:  # one long plane, which can be read in vectors
        outer, inner = 1, outer * inner
    depth, resident, registers = _LOADS[inputs]
    if elu:  # its arithmetic needs the registers
        depth //= 2
    tile = _tile(channels, inner, item_size, aligned, depth, machine)
    blocks = cdiv(channels, tile.channels)
    # channels_last programs all run in one wave: each writes a whole block of partial sums.
    programs = machine.multiprocessors * resident * (PLANE_WAVES if tile.planes else 1)
    most = 2 if machine.coarse else max(programs // blocks, 1)
    edges = tile.planes and inner % tile.vector > 0
    vectors = max(inner - (tile.vector - 1 if edges else 0), 0) // tile.vector  # `bulk_vectors`
    tiles = cdiv(outer * vectors if tile.planes else outer, tile.rows)
    if tile.planes and not machine.coarse:  # two tiles or more per program, for its set-up
        most = min(most, max(tiles // 2, cdiv(programs // PLANE_WAVES, blocks)))
    parts = bulk_parts = min(tiles, most)
    if edges:
        parts += min(cdiv(2 * outer, tile.edge_rows), most)
    sizes = outer, channels, inner, parts, bulk_parts
    return LaunchPlan(blocks * parts, parts, sizes, tile, registers)
