"""A workspace as one tar file. docs/spec/format.md describes it."""

MTIME, XATTRS, OPAQUE = "CHIMERA.mtime", "CHIMERA.xattrs", "CHIMERA.opaque"
ACL = "CHIMERA.acl"
END = b"end"
MAX_HEADER = 1 << 20
