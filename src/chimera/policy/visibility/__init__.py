"""Which real paths a policy hides on this host, and where it shows the others."""
