"""The front door for an agent that speaks the Model Context Protocol: one sandbox, over stdio."""
