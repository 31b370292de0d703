from benchmarks.compile_kernels import spills_in_loops

LISTING = """
        /*0000*/       STL [R1], R2 ;
        /*0010*/   @P0 BRA `(.L_x_2) ;
.L_x_0:
        /*0020*/       LDL.LU R3, [R1] ;
.L_x_1:
        /*0030*/   @P1 STL.64 [R1+0x8], R4 ;
        /*0040*/       LDS R5, [R6] ;
        /*0050*/   @P1 BRA `(.L_x_1) ;
        /*0060*/   @P2 BRA.U !UP0, `(.L_x_0) ;
.L_x_2:
        /*0070*/       LDL R2, [R1] ;
        /*0080*/       EXIT ;
.L_x_3:
        /*0090*/       BRA `(.L_x_3);
"""


def test_only_spills_between_a_label_and_a_branch_back_count_and_each_once():
    assert spills_in_loops(LISTING) == 2
