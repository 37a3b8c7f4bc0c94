"""What fast kernels share, as pieces that are traced into them.

    pipeline     barrier set-up, releasing stages, dependent launch
    spec         all that is compiled into a warp-specialised GEMM
    scheduler    which tiles a block computes
    producer     the loads that fill the stages
    mainloop     from the stages to an accumulator
    split_k      adding the accumulators of blocks that share a tile
    epilogue     from an accumulator's element to an output
    stores       from registers to global memory
    scatter      the same, for rows that each have a place of their own
    gemm         the roles that run those pieces

`indexing` and `vectors` serve kernels of any kind.
"""
