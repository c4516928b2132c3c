"""The order of 4-bit and 8-bit codes in 32-bit words: as checkpoints store them, and as the kernels read them.

The kernels' unit is a tile of 16 rows by 128 of K, in 256 words. Word `128*(s//4) + 4*(4*g+t) + s%4` holds in nibble
`r + 2*c + 4*e` the code of row `2*g + r` and k = `16*s + 8*c + 2*t + e`. So lane `4*g + t` loads 16 bytes at a time,
each word is its A fragment for MMA step `s`, and a shift and a mask turn nibbles i and i + 4 into one A register.
A lane's two rows are neighbours, so one load brings both scales and one store takes both results.

A tile of 8-bit codes is two such lines of 256 words. Word `128*(s//2) + 4*(4*g+t) + 2*(s%2) + c` holds them in byte
`r + 2*e`.
"""

import torch
from torch import Tensor

TILE_N, TILE_K = 16, 128
TILE_WORDS = TILE_N * TILE_K // 8


def pad_to_multiples(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Append zeros, copying only if any are needed."""
    below, right = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    return torch.nn.functional.pad(matrix, (0, right, 0, below)) if below or right else matrix


def pack_tiles(codes: Tensor, bits: int = 4) -> Tensor:
    """uint8 [N, K] to int32 [ceil(K/128), ceil(N/16) * bits/4, 256]."""
    codes = pad_to_multiples(codes, TILE_N, TILE_K)
    n_tiles, k_tiles = codes.shape[0] // TILE_N, codes.shape[1] // TILE_K
    if bits == 8:
        ordered = codes.reshape(n_tiles, 8, 2, k_tiles, 4, 4, 4, 2).permute(3, 0, 4, 1, 6, 5, 7, 2)
        return ordered.reshape(k_tiles, 2 * n_tiles, 4 * TILE_WORDS).view(torch.int32)
    upper, lower = codes.reshape(n_tiles, 8, 2, k_tiles, 2, 4, 2, 4, 2).unbind(2)
    pairs = torch.add(upper, lower, alpha=16)  # a byte for each (n, g, k, s//4, s%4, c, t, e)
    return pairs.permute(2, 0, 3, 1, 6, 4, 7, 5).reshape(k_tiles, n_tiles, 4 * TILE_WORDS).view(torch.int32)


def unpack_tiles(words: Tensor, bits: int = 4) -> Tensor:
    """The inverse of `pack_tiles`, padding included."""
    k_tiles, n_tiles = len(words), words.shape[1] * 4 // bits
    if bits == 8:
        ordered = words.view(torch.uint8).view(k_tiles, n_tiles, 4, 8, 4, 4, 2, 2).permute(1, 3, 7, 0, 2, 5, 4, 6)
        return ordered.reshape(n_tiles * TILE_N, k_tiles * TILE_K)
    pairs = words.view(torch.uint8).view(k_tiles, n_tiles, 2, 8, 4, 4, 2, 2).permute(1, 3, 0, 2, 5, 7, 4, 6)
    pairs = pairs.reshape(n_tiles, 8, k_tiles * TILE_K)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).view(n_tiles * TILE_N, k_tiles * TILE_K)


def pack_rows(codes: Tensor, bits: int = 4) -> Tensor:
    """uint8 [R, C] to int32 [R, ceil(C * bits/32)], lowest first."""
    codes = pad_to_multiples(codes, 1, 32 // bits)
    pairs = codes if bits == 8 else torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16)
    return pairs.flatten().view(torch.int32).view(len(codes), -1)


def unpack_rows(words: Tensor, bits: int = 4) -> Tensor:
    """The inverse of `pack_rows`, padding included."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)


def pack_rows_awq(codes: Tensor) -> Tensor:
    """As `pack_rows`, but a word holds columns 0, 2, 4, 6, 1, 3, 5, 7."""
    return pack_rows(codes.unflatten(1, (-1, 4, 2)).mT.flatten(1))


def unpack_rows_awq(words: Tensor) -> Tensor:
    return unpack_rows(words).unflatten(1, (-1, 2, 4)).mT.flatten(1)
