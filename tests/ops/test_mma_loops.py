"""Where products use mma.sync, the default plans' main loops spend little on anything else."""

import pytest
from mma_loops import PRODUCTS, TARGETS, loop_of, main_loop, product_kernel

# The most other instructions for each product.
LIMITS = {"16-bit": 1.25, "int8_rowwise": 1.25, "fp8": 3.5, "int4": 3.5, "int4, 16 rows": 11}
EXCEPTIONS = {("fp8", "sm_80"): 7, ("16-bit", "sm_120"): 2.25}

LISTING = """
.L_x_0:
        /*0000*/                   MOV R0, RZ ;
.L_x_1:
        /*0010*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0020*/               @P0 BRA `(.L_x_2) ;
        /*0030*/              @!PT LDS RZ, [RZ] ;
        /*0040*/                   LDGSTS.E.128 [R1], [R2.64] ;
.L_x_2:
        /*0050*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0060*/              @!P1 BRA `(.L_x_1) ;
        /*0070*/               @P2 BRA `(.L_x_0) ;
"""


def test_the_innermost_loop_with_products_is_read():
    assert main_loop(LISTING).operations == ["HMMA", "BRA", "LDGSTS", "HMMA", "BRA"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_default_plan(name, target):
    built = product_kernel(name, target)
    loop = loop_of(built)
    assert loop.products >= 32 and built.spill_bytes == 0
    assert loop.others <= EXCEPTIONS.get((name, target), LIMITS[name])
