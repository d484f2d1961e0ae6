"""`chimera gateway`: sandboxes and workspaces over HTTP, and the page that reviews them."""
