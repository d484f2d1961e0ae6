"""One run from start to end: a workspace, an engine, the walls and a supervisor, put together."""
