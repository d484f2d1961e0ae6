"""Makes sense of changes for a person: their summary, their risks and their patches."""
