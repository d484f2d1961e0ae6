"""What a sandbox may see and do. Start at `options`, which declares every option.

`parsing` turns flags, keywords and profiles into a `Policy`. Nothing here changes the host.
"""
