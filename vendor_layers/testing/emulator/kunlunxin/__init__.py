"""What an XPU has beyond its table. Paddle's support for it is built in, and not a plug-in.

`wheel` makes the CPU build of Paddle answer as the XPU build does, `registry` lists the kernels,
`products` rounds as the chip does, and `attention` and `fused` stand in for its fused kernels.
"""
