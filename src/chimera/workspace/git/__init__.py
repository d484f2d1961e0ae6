"""Brings a guest's commits to the host as commits. The bytes of `.git` are never merged.

`layout` finds the repositories, and `guest` reads what the guest did to their references, as data.
`quarantine` fetches the objects from a sandbox into a temporary repository, in which `replay`
rewrites commits. `merge` decides what becomes of each reference and index, and `update` is the
journalled step that then changes the host.
"""
