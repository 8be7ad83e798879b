"""Compile each GPU kernel for sm_80 and sm_90, which needs no GPU, and print the size of each binary."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from compressed_replay.codecs.blocks import cuda as blocks
from compressed_replay.codecs.tiles import cuda as tiles

KERNELS = [(tiles.paint, "*i64 *i64 *i16 *i32 *i16 *i32 *i32 i32 i32 i32", {"pitch": 21, "n_cells": 1764}, 1)]
for bits in (8, 16):
    shape = {"down": 21, "across": 21, "bits": bits}
    KERNELS += [
        (blocks.unpack, "*u8 *i64 *i32 *i32 *i32 *i32 i32", shape, 4),
        (blocks.paint, "*i64 *i32 *i32", shape, 4),
    ]

for capability in (80, 90):
    for kernel, types, constants, n_warps in KERNELS:
        signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
        target = GPUTarget("cuda", capability, 32)
        print(len(triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": n_warps}).asm["cubin"]))
