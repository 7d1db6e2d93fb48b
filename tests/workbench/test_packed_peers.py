"""What the 4-bit peers' adapters decide without a GPU."""

import pytest

import workbench as wb
from workbench.builtin_ops._packed_peers import humming_tiles


def ranges(*tiles):
    return [[above, most, {"block_shape": shape}] for above, most, shape in tiles]


UP = ranges((0, 64, (8, 256)), (64, 1200, (40, 256)), (1200, 2**30, (96, 256)))
DOWN = ranges((0, 8, (8, 128)), (8, 64, (8, 256)), (64, 500, (40, 256)), (500, 900, (40, 512)), (900, 2**30, (48, 512)))


@pytest.mark.parametrize(("slots", "second"), [(8, (8, 128)), (9, (8, 256)), (500, (40, 256)), (1024, (40, 512))])
def test_hummings_second_product_keeps_its_own_tile_unless_that_has_other_rows_than_the_first(slots, second):
    assert humming_tiles(UP, DOWN, slots)[1]["block_shape"] == second


def test_humming_is_left_out_if_its_products_share_no_block():
    with pytest.raises(wb.Unsupported, match="no block size in common"):
        humming_tiles(UP, DOWN, 2000)
