"""`chimera mcp`: one sandbox for an agent that speaks the Model Context Protocol, over stdio."""
