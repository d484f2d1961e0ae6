"""Which paths on this host a policy hides. Engines keep guests from them; `apply` skips them."""
