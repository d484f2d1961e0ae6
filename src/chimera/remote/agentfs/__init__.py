"""A workspace as an AgentFS database, schema 0.4. docs/spec/format.md says what goes where.

The tables that start with `chimera_` hold what AgentFS has no place for. Its own tools pass over
them, and a database without them imports too.
"""

FORMAT = 1
"""Of the `chimera_` tables."""
ROOT_INODE = 1
MAGIC = b"SQLite format 3\0"
SUFFIXES = (b".db", b".sqlite", b".sqlite3")
