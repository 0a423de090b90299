"""Which chains suit a target, what they cost, and their schedules. The numbers were found on an H200."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from d4r_kernels.convolution.chain import Chain
from d4r_kernels.convolution.chained import Chained, Epilogue
from d4r_kernels.convolution.computed import Computed
from d4r_kernels.convolution.slabs import Layout
from d4r_kernels.tensors import Features
from d4r_shaders import MatrixUnits, Target

_FEWEST_ROWS, _ROWS, _ROWS_WITH_HALO = 4, 6, 12
_MOST_SUBGROUPS = 6
_MOST_WEIGHT_REGISTERS = 44
"""If a lane holds more weights, a multiprocessor has room for a workgroup less."""
_PRODUCT_COST = 0.14
"""A product, with its loads, takes this share of the time in which a tile comes from memory."""
_EPILOGUE_PRODUCTS = 4
"""An epilogue takes about as long as so many products."""


def suits_chains(units: MatrixUnits) -> bool:
    """Tell whether a tile of sums can go straight to workgroup memory, and be the next layer's operand."""
    return units.n == units.k and units.has_narrow_sums


def chain_cost(chain: Chain, target: Target) -> float | None:
    """Estimate the time, as that of moving so many tiles of each pixel. None is for what does not fit."""
    if not (layout := _layout(chain, target)):
        return None
    taller = {slab: len(layout.rows_of(slab)) / layout.rows for slab in chain.margins}
    # Loading a block's weights takes about as long as two more rows.
    products = sum(
        link.result.tiles * (link.products + _EPILOGUE_PRODUCTS) * (taller[link.result] + 2 / layout.rows)
        for link in chain.links
    )
    moves = sum(each.tiles * taller[each] for each in chain.inputs) + sum(each.tiles for each in chain.kept)
    return moves + _PRODUCT_COST * products * layout.units.m / layout.columns


def chained_candidates(
    target: Target,
    chain: Chain,
    inputs: Sequence[Computed],
    epilogues: Sequence[Epilogue],
    results: Sequence[Features],
) -> Iterator[Chained]:
    """Each takes fewer registers than the one before. The chain must have a cost."""
    layout, widest = _layout(chain, target), max(link.result.tiles for link in chain.links)
    assert layout
    most = min(_MOST_SUBGROUPS, target.workgroup_size // layout.units.subgroup_size)
    schedule = Chained(
        target,
        chain=chain,
        inputs=tuple(inputs),
        epilogues=tuple(epilogues),
        results=tuple(results),
        rows=layout.rows,
        subgroups=most // widest * widest or most,
    )
    if schedule.weight_registers <= _MOST_WEIGHT_REGISTERS:
        yield replace(schedule, holds_weights=True)
    yield from (replace(schedule, rows=rows) for rows in range(layout.rows, 0, -2))


def _layout(chain: Chain, target: Target) -> Layout | None:
    """Return the tallest block that is of use and fits."""
    units = target.matrix
    assert units
    weight_registers = max(link.products for link in chain.links) * units.operand_registers
    if 4 * chain.halo > units.m or 2 * weight_registers >= units.registers:
        return None
    most = _FEWEST_ROWS if target.software else _ROWS_WITH_HALO if chain.halo else _ROWS
    layouts = (Layout(chain, units, rows) for rows in range(most, _FEWEST_ROWS - 1, -2))
    return next((each for each in layouts if each.bytes <= target.workgroup_memory), None)
