"""Makes sense of changes for a person: their groups, their risks and their patches."""
